{% extends "elementwise.wgsl" %}
{% block value %}
// [row, cosines or sines, pair]. The host works them out, since far positions need float64.
{{ read("turns", "array<f32>") }}
const PAIRS = {{ pairs }}u;

fn element(at: u32) -> f32 { return x[at / 4u][at % 4u]; }

fn turned(row: u32, at: u32) -> f32 {
    let place = at % (4u * STRIDE) % {{ head_size }}u;
    if place >= 2u * PAIRS { return element(at); }
    let turn = row * 2u * PAIRS + place % PAIRS;
    let other = element(select(at - PAIRS, at + PAIRS, place < PAIRS)) * select(1.0, -1.0, place < PAIRS);
    return element(at) * turns[turn] + other * turns[turn + PAIRS];
}

fn value(row: u32, at: u32) -> vec4f {
    return vec4f({% for i in range(4) %}turned(row, 4u * at + {{ i }}u), {% endfor %});
}
{% endblock %}
