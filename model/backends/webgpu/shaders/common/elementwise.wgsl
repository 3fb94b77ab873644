// A thread computes four neighbouring elements, with `value` from the template that extends this one.

{{ write("out", "array<vec4f>") }}
{{ read("x", "array<vec4f>") }}
const STRIDE = {{ padded(width) // 4 }}u;

// Numbers the four columns of the output at `at`. Those in the padding repeat the last one.
fn columns_of(at: u32) -> vec4u { return min(vec4u(0u, 1u, 2u, 3u) + at % STRIDE * 4u, vec4u({{ width - 1 }}u)); }

// Reads four columns of an `x` whose rows are `stride` floats apart.
fn gather(row: u32, stride: u32, columns: vec4u) -> vec4f {
    let at = row * stride + columns;
    return vec4f({% for i in range(4) %}x[at[{{ i }}] / 4u][at[{{ i }}] % 4u], {% endfor %});
}

{% block value %}{% endblock %}

fn run(group: u32, thread: u32) {
    let at = group * THREADS + thread;
    if at >= step.{{ rows }} * STRIDE { return; }
    // A matmul reads the padding too, so it stays zero even in a row that is NaN.
    let columns = vec4u(0u, 1u, 2u, 3u) + at % STRIDE * 4u;
    out[at] = select(vec4f(), value(at / STRIDE, at), columns < vec4u({{ width }}u));
}
