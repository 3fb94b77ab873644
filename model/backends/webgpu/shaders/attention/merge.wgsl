// Joins the partial results of an attention whose keys were split. A thread computes one element of one head.

{{ write("out", "array<f32>") }}
// [row, head, split]: the weighted sum of its values, then its highest score and the sum of its weights.
{{ read("parts", "array<f32>") }}

const SIZE = {{ heads.size }}u;
const WIDTH = {{ heads.count }}u * SIZE;
const PART = SIZE + 2u;

fn run(group: u32, thread: u32) {
    let at = group * THREADS + thread;
    if at >= step.{{ query_rows }} * WIDTH { return; }
    let first = at / SIZE * {{ splits }}u * PART;
    let end = first + {{ splits }}u * PART;
    var max_score = parts[first + SIZE];
    for (var part = first + PART; part < end; part += PART) { max_score = max(max_score, parts[part + SIZE]); }
    var sum = 0.0;
    var total = 0.0;
    for (var part = first; part < end; part += PART) {
        let rescale = exp(max(parts[part + SIZE] - max_score, -200.0));
        sum += rescale * parts[part + at % SIZE];
        total += rescale * parts[part + SIZE + 1u];
    }
    out[at / WIDTH * {{ padded(heads.count * heads.size) }}u + at % WIDTH] = sum / total;
}
