{% extends "elementwise.wgsl" %}
{% block value %}
// Applies RoPE. The table is [row, cosines or sines, pair].
// The host fills it, since far positions need float64.
{{ read("cos_sin", "array<f32>") }}
const PAIRS = {{ pairs }}u;

fn element(at: u32) -> f32 { return x[at / 4u][at % 4u]; }

fn rotated(row: u32, at: u32) -> f32 {
    let place = at % (4u * STRIDE) % {{ head_size }}u;
    if place >= 2u * PAIRS { return element(at); }
    let angle = row * 2u * PAIRS + place % PAIRS;
    let other = element(select(at - PAIRS, at + PAIRS, place < PAIRS)) * select(1.0, -1.0, place < PAIRS);
    return element(at) * cos_sin[angle] + other * cos_sin[angle + PAIRS];
}

fn value(row: u32, at: u32) -> vec4f {
    return vec4f({% for i in range(4) %}rotated(row, 4u * at + {{ i }}u), {% endfor %});
}
{% endblock %}
