{% extends "elementwise.wgsl" %}
{% block value %}
// gpt-oss's activation, with `x` as the gate. It clamps by `select`, since `min` and `max` may hide a NaN.
{{ read("up", "array<vec4f>") }}
const LIMIT = vec4f({{ limit }}f);

fn value(row: u32, at: u32) -> vec4f {
    let g = select(x[at], LIMIT, x[at] > LIMIT);
    let u = select(up[at], sign(up[at]) * LIMIT, abs(up[at]) > LIMIT);
    return (u + 1.0) * g / (1.0 + exp(min(-g * {{ alpha }}f, vec4f(80.0))));
}
{% endblock %}
