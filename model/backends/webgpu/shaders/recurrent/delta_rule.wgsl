{% extends "recurrent.wgsl" %}
{% block advance %}
// The state is one column of a value head's matrix, with an element for each of a key's.
{{ read("qkv", "array<f32>") }}
{{ read("alpha", "array<f32>") }}
{{ read("beta", "array<f32>") }}
{{ read("learned", "array<vec2f>") }}  // each head's decay rate and alpha's bias

const KEY_WIDTH = {{ key_heads }}u * KEPT;

fn advance(row: u32, column: u32) -> f32 {
    let head = column / {{ width // heads }}u;
    let start = row * {{ padded(2 * key_heads * kept + width) }}u;
    let q = start + head % {{ key_heads }}u * KEPT;
    let k = q + KEY_WIDTH;
    let gate = row * {{ padded(heads) }}u + head;
    let kept_share = decay(learned[head].x * softplus(alpha[gate] + learned[head].y));

    var squares = vec2f({{ eps }}f);  // of q and of k, whose lengths are divided out of the sums
    var recalled = 0.0;
{% for i in range(kept) %}
    let qk{{ i }} = vec2f(qkv[q + {{ i }}u], qkv[k + {{ i }}u]);
    squares += qk{{ i }} * qk{{ i }};
    recalled += qk{{ i }}.y * state[{{ i }}];
{% endfor %}
    let scales = inverseSqrt(squares);
    let error = qkv[start + 2u * KEY_WIDTH + column] - kept_share * scales.y * recalled;
    let update = scales.y * sigmoid(beta[gate]) * error;
    var sum = 0.0;
{% for i in range(kept) %}
    state[{{ i }}] = kept_share * state[{{ i }}] + qk{{ i }}.y * update;
    sum += qk{{ i }}.x * state[{{ i }}];
{% endfor %}
    return sum * scales.x * {{ kept ** -0.5 }}f;
}
{% endblock %}
