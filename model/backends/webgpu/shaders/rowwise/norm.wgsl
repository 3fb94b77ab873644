// RMSNorm or LayerNorm. A workgroup normalizes one run of SIZE elements: a row, a head or a group.

{{ write("out", "array<f32>") }}
{{ read("x", "array<f32>") }}
{{ read("affine", "array<vec2f>") }}  // weight and bias

const LANES = THREADS;
const SIZE = {{ size }}u;
const RUNS = {{ width // size }}u;
{% include "reduce.wgsl" %}

fn run(group: u32, thread: u32) {
    if group >= step.{{ rows }} * RUNS { return; }
    let start = group / RUNS * {{ padded(width) }}u + group % RUNS * SIZE;
    var mean = 0.0;
{% if centered %}
    for (var i = thread; i < SIZE; i += THREADS) { mean += x[start + i]; }
    mean = lanes_sum(vec4f(mean), thread).x / f32(SIZE);
{% endif %}
    var squares = 0.0;
    for (var i = thread; i < SIZE; i += THREADS) { squares += (x[start + i] - mean) * (x[start + i] - mean); }
    let rms = sqrt(lanes_sum(vec4f(squares), thread).x / f32(SIZE) + {{ eps }}f);
    let first = group % RUNS * SIZE % {{ weight_width }}u;  // 0 if the runs share their weights
    for (var i = thread; i < SIZE; i += THREADS) {
        out[start + i] = (x[start + i] - mean) / rms * affine[first + i].x + affine[first + i].y;
    }
}
