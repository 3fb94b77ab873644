// The matrix-vector kernel, for decoding, where reading the weights is the cost. LANES threads walk one row
// side by side, so that their reads are adjacent, and each weight serves up to four inputs.

{% include "product.wgsl" %}
const LANES = THREADS / OUTPUTS;
{% include "reduce.wgsl" %}

fn product(w: mat4x4f, at: u32) -> f32 {
    return dot(w[0] * x[at] + w[1] * x[at + 1u] + w[2] * x[at + 2u] + w[3] * x[at + 3u], vec4f(1.0));
}

fn run(group: u32, thread: u32) {
    let job = job_of(group);
    if job.inputs == 0u { return; }
    let row = weight_row(job, thread / LANES);
    let starts = vec4u({% for i in range(tile.tokens) %}x_start(job, {{ i }}u), {% endfor %}{{ "0u, " * (4 - tile.tokens) }});
    var sums = vec4f();
    for (var unit = thread % LANES; unit < UNITS; unit += LANES) {
        let w = dequantize(row, unit);
{% for i in range(tile.tokens) %}
        sums[{{ i }}] += product(w, starts[{{ i }}] + unit * 4u);
{% endfor %}
    }
    sums = lanes_sum(sums, thread);
    if thread % LANES < TOKENS { store(job, thread % LANES, thread / LANES, sums[thread % LANES]); }
}
