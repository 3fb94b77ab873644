// A thread computes four neighbouring elements, with `value` from the template that extends this one.

{{ write("out", "array<vec4f>") }}
{{ read("x", "array<vec4f>") }}
const STRIDE = {{ padded(width) // 4 }}u;

{% block value %}{% endblock %}

fn run(group: u32, thread: u32) {
    let at = group * THREADS + thread;
    if at >= step.{{ rows }} * STRIDE { return; }
    // A matmul reads the padding too, so it stays zero even in a row that is NaN.
    let columns = vec4u(0u, 1u, 2u, 3u) + at % STRIDE * 4u;
    out[at] = select(vec4f(), value(at / STRIDE, at), columns < vec4u({{ width }}u));
}
