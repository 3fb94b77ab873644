// `matmul.wgsl` and `matvec.wgsl` share this.
// A workgroup's job is OUTPUTS rows of weights for up to TOKENS inputs.

{% include "unpack.wgsl" %}
{{ write("out", "array<f32>") }}
{{ read("x", "array<vec4f>") }}
{% if biased %}
{{ read("bias", "array<f32>") }}
{% endif %}

const OUTPUTS = {{ tile.outputs }}u;
const TOKENS = {{ tile.tokens }}u;
const WIDTH = {{ width }}u;  // outputs of one matrix

// `base` is the matrix's first row in its stack. A job with no inputs has nothing to do.
struct Job { base: u32, output: u32, input: u32, inputs: u32 }

{% if routed %}
{% include "routes.wgsl" %}
{{ read("sorted", "Sorted") }}

fn job_of(group: u32) -> Job {
    let across = (WIDTH + OUTPUTS - 1u) / OUTPUTS;
    if group / across >= sorted.count { return Job(); }
    let tile = sorted.tiles[group / across];
    let job = Job(tile.expert * WIDTH, group % across * OUTPUTS, tile.start, tile.count);
    let first = job.base + job.output;
    if first + OUTPUTS <= piece.first || first >= piece.first + piece.count { return Job(); }
    return job;
}

fn out_row(input: u32) -> u32 { return sorted.routes[input]; }
{% else %}
fn job_of(group: u32) -> Job {
    let across = (piece.count + OUTPUTS - 1u) / OUTPUTS;
    let input = min(group / across * TOKENS, step.{{ rows }});
    return Job(0u, piece.first + group % across * OUTPUTS, input, min(TOKENS, step.{{ rows }} - input));
}

fn out_row(input: u32) -> u32 { return input; }
{% endif %}

// These two locate an input and a row of weights. Beyond the job's inputs or the piece's rows they repeat
// the last one, and `store` drops that result.
fn x_start(job: Job, number: u32) -> u32 {
    return out_row(job.input + min(number, job.inputs - 1u)) / {{ fan_out }}u * UNITS * 4u;
}

fn weight_row(job: Job, number: u32) -> u32 {
    return min(job.base + job.output + number - piece.first, piece.count - 1u);
}

fn store(job: Job, input: u32, number: u32, sum: f32) {
    let output = job.output + number;
    if input < job.inputs && output < WIDTH && job.base + output - piece.first < piece.count {
        out[out_row(job.input + input) * {{ padded(width) }}u + output] = sum{{ " + bias[job.base + output]" if biased else "" }};
    }
}
