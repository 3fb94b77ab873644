{% extends "recurrent.wgsl" %}
{% block advance %}
// The state is the column's latest inputs, the oldest first.
{{ read("x", "array<f32>") }}
{{ read("learned", "array<f32>") }}  // [each tap and then the bias, WIDTH]

fn advance(row: u32, column: u32) -> f32 {
    let newest = x[row * {{ padded(width) }}u + column];
    var sum = learned[(KEPT + 1u) * WIDTH + column] + learned[KEPT * WIDTH + column] * newest;
{% for i in range(kept) %}
    sum += learned[{{ i * width }}u + column] * state[{{ i }}];
    state[{{ i }}] = {{ "newest" if loop.last else "state[%d]" % (i + 1) }};
{% endfor %}
    return sum{{ " * sigmoid(sum)" if silu else "" }};
}
{% endblock %}
