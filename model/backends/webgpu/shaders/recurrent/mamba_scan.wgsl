{% extends "recurrent.wgsl" %}
{% block advance %}
// The state is one row of a head's matrix, with an element for each of B's.
{{ read("xbc", "array<f32>") }}
{{ read("dt", "array<f32>") }}
{{ read("learned", "array<array<f32, 3>>") }}  // each head's dt_bias, A and D

fn advance(row: u32, column: u32) -> f32 {
    let head = column / {{ sizes.head_size }}u;
    let start = row * {{ padded(sizes.xbc_width) }}u;
    let b = start + WIDTH + head / {{ sizes.heads // sizes.groups }}u * KEPT;
    let c = b + {{ sizes.groups }}u * KEPT;
    let unclamped = softplus(dt[row * {{ padded(sizes.heads) }}u + head] + learned[head][0]);
    let time_step = or_nan(clamp(unclamped, {{ min_step }}f, {{ max_step }}f), unclamped);
    let kept_share = decay(time_step * learned[head][1]);
    let x = xbc[start + column];
    let update = time_step * x;
    var sum = learned[head][2] * x;
{% for i in range(kept) %}
    state[{{ i }}] = kept_share * state[{{ i }}] + update * xbc[b + {{ i }}u];
    sum += state[{{ i }}] * xbc[c + {{ i }}u];
{% endfor %}
    return sum;
}
{% endblock %}
