// The tiled matmul, for prefill. The workgroup dequantizes a tile of weights and fetches a tile of inputs,
// 32 columns at a time. Each thread then sums 4 outputs for 4 inputs in registers. Its outputs lie ACROSS
// apart, so that neighbouring threads read different banks.

{% include "product.wgsl" %}

const ACROSS = OUTPUTS / 4u;
const_assert THREADS == 2u * OUTPUTS && THREADS == ACROSS * TOKENS / 4u;

// F16 weights are staged as f16, which halves their workgroup memory and its traffic, and loses nothing.
alias Staged = vec4<{{ "f16" if f16 and layout.type.name == "F16" else "f32" }}>;
var<workgroup> w_tile: array<Staged, 8u * OUTPUTS>;  // [four columns, output]
var<workgroup> x_tile: array<vec4f, 8u * TOKENS>;  // [input, four columns]

fn run(group: u32, thread: u32) {
    let job = job_of(group);
    if job.inputs == 0u { return; }
    let row = weight_row(job, thread / 2u);
    let fetched = x_start(job, thread / 4u) + thread % 4u * 2u;
    let output = thread % ACROSS;
    let input = thread / ACROSS * 4u;
    var sums = mat4x4f();  // [input, output]
    for (var unit = 0u; unit < UNITS; unit += 2u) {
        let decoded = dequantize(row, unit + thread % 2u);
{% for i in range(4) %}
        w_tile[(thread % 2u * 4u + {{ i }}u) * OUTPUTS + thread / 2u] = Staged(decoded[{{ i }}]);
{% endfor %}
        x_tile[thread * 2u] = x[fetched + unit * 4u];
        x_tile[thread * 2u + 1u] = x[fetched + unit * 4u + 1u];
        workgroupBarrier();
        if input < job.inputs {
            for (var k = 0u; k < 8u; k++) {
                let at = k * OUTPUTS + output;
                let w = mat4x4f({% for i in range(4) %}vec4f(w_tile[at + {{ i }}u * ACROSS]), {% endfor %});
{% for i in range(4) %}
                sums[{{ i }}] += x_tile[(input + {{ i }}u) * 8u + k] * w;
{% endfor %}
            }
        }
        workgroupBarrier();
    }
{% for i in range(4) %}{% for j in range(4) %}
    store(job, input + {{ i }}u, output + {{ j }}u * ACROSS, sums[{{ i }}][{{ j }}]);
{% endfor %}{% endfor %}
}
