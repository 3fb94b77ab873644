// A thread computes one column of `out` for one chunk, a row at a time, with `advance` from the template that
// extends this one. The column's share of the state is KEPT floats, which stay in registers meanwhile. Loops
// over those are unrolled, since an index that varies would move them to memory.

// Rows that take a state from one slot and leave it in another. A sequence's first has a negative source.
struct Run { first: u32, count: u32, source: i32, destination: u32 }

{{ write("out", "array<f32>") }}
{{ write("states", "array<f32>") }}  // [slot, KEPT, WIDTH]
{{ read("runs", "array<Run>") }}
{{ read("first_runs", "array<u32>") }}  // where each chunk's runs start

const WIDTH = {{ width }}u;
const KEPT = {{ kept }}u;

var<private> state: array<f32, KEPT>;

// `exp`, `max` and `clamp` may hide a NaN. This brings back the one that `x` was.
fn or_nan(result: f32, x: f32) -> f32 { return select(result, x, is_nan(vec4f(x)).x); }

fn sigmoid(x: f32) -> f32 { return or_nan(1.0 / (1.0 + exp(min(-x, 80.0))), x); }

// A series takes the place of `log` near 1, where a GPU's has too few correct digits.
fn softplus(x: f32) -> f32 {
    let e = exp(max(-abs(x), -80.0));
    let series = e * (1.0 - e * (1.0 / 2.0 - e * (1.0 / 3.0 - e * (1.0 / 4.0 - e / 5.0))));
    return or_nan(max(x, 0.0) + select(log(1.0 + e), series, e < 0.05), x);
}

fn decay(exponent: f32) -> f32 { return or_nan(exp(max(exponent, -80.0)), exponent); }

{% block advance %}{% endblock %}

fn run(group: u32, thread: u32) {
    let chunk = (group * THREADS + thread) / WIDTH;
    let column = (group * THREADS + thread) % WIDTH;
    if chunk >= step.chunks { return; }
    let source = runs[first_runs[chunk]].source;
    if source >= 0 {
        let at = u32(source) * KEPT * WIDTH + column;
{% for i in range(kept) %}
        state[{{ i }}] = states[at + {{ i * width }}u];
{% endfor %}
    }
    for (var number = first_runs[chunk]; number < first_runs[chunk + 1u]; number++) {
        let rows = runs[number];
        for (var row = rows.first; row < rows.first + rows.count; row++) {
            out[row * {{ padded(width) }}u + column] = advance(row, column);
        }
        let at = rows.destination * KEPT * WIDTH + column;
{% for i in range(kept) %}
        states[at + {{ i * width }}u] = state[{{ i }}];
{% endfor %}
    }
}
