{% extends "elementwise.wgsl" %}
{% block value %}
// Applies the activation function, and multiplies by `up` if it is gated.
{% if gated %}
{{ read("up", "array<vec4f>") }}
{% endif %}

fn activated(v: vec4f) -> vec4f {
{% if function == "identity" %}
    return v;
{% elif function == "sigmoid" %}
    return select(1.0 / (1.0 + exp(min(-v, vec4f(80.0)))), v, is_nan(v));
{% elif function == "tanh" %}
    return safe_tanh(v);
{% elif function == "relu" %}
    return select(v, vec4f(), v < vec4f());  // `max` may turn a NaN into 0, and so hide it
{% elif function == "relu2" %}
    return select(v * v, vec4f(), v < vec4f());
{% elif function == "silu" %}
    return v / (1.0 + exp(min(-v, vec4f(80.0))));
{% elif function == "gelu_tanh" %}
    return v / (1.0 + exp(min(-1.5957691216 * (v + 0.044715 * v * v * v), vec4f(80.0))));
{% else %}
    // Exact GELU needs the normal distribution's tail, which comes from formula 7.1.26 of Abramowitz and Stegun.
    let t = 1.0 / (1.0 + 0.3275911 * 0.7071067812 * abs(v));
    let series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    let tail = 0.5 * t * series * exp(-0.5 * v * v);
    return v * select(1.0 - tail, tail, v < vec4f());
{% endif %}
}

fn value(row: u32, at: u32) -> vec4f {
{% if x_width == width %}
    let v = x[at];
{% else %}
    let v = gather(row, {{ padded(x_width) }}u, columns_of(at) / {{ width // x_width }}u);  // one for each head
{% endif %}
    return activated(v){{ " * up[at]" if gated else "" }};
}
{% endblock %}
