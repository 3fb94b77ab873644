// Looks up embeddings. A thread dequantizes sixteen weights of one row.

{% include "unpack.wgsl" %}
{{ write("out", "array<mat4x4f>") }}
{{ read("rows", "array<Row>") }}

fn run(group: u32, thread: u32) {
    let at = group * THREADS + thread;
    if at >= step.tokens * UNITS { return; }
    let row = rows[at / UNITS].{{ index }} - piece.first;  // wraps around if it lies before this piece
    if row < piece.count { out[at] = dequantize(row, at % UNITS); }
}
