// Every kernel starts with this. Shaders are Jinja templates, filled with the plan's exact sizes.

{% if f16 %}
enable f16;
{% endif %}

const THREADS = {{ threads }}u;
const PAGE = {{ page_size }}u;

// How many rows of each kind this step has, and how many chunks.
struct Step { tokens: u32, outputs: u32, routes: u32, chunks: u32 }
// A row of the batch. `output_row` is indexed by output instead: entry n has the row of the n-th output.
struct Row { tokens: u32, positions: u32, segments: u32, end: u32, table: u32, output_row: u32 }
// The rows of a matrix, or the heads of a KV cache, that one binding holds.
struct Piece { first: u32, count: u32 }

{{ uniform("step", "Step") }}

var<private> subgroup_size: u32;

// A grid that is too long for one dimension is folded into two, so it may have groups to spare.
@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) place: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) thread: u32,
{% if subgroups %}
    @builtin(subgroup_size) size: u32,
{% endif %}
) {
{% if subgroups %}
    subgroup_size = size;
{% endif %}
    run(place.y * grid.x + place.x, thread);
}

// Tests for NaN by the bits, which no compiler's assumptions about NaN can change.
fn is_nan(x: vec4f) -> vec4<bool> {
    return (bitcast<vec4u>(x) & vec4u(0x7FFFFFFFu)) > vec4u(0x7F800000u);
}

// Computes tanh for any input. Some GPUs give NaN where the exponentials inside their own `tanh` overflow,
// and others clamp, which hides a NaN.
fn safe_tanh(x: vec4f) -> vec4f {
    return select(select(tanh(x), sign(x), abs(x) > vec4f(10.0)), x, is_nan(x));
}
