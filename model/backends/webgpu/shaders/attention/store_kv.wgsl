// A thread stores one token's key or value for one head, rounded as `kv_types.py` defines.

{% set sources = ["k", "v"] %}
{% include "kv_cache.wgsl" %}
{{ write("cache", "array<u32>") }}

// Returns the bits of the absolute values. No compiler's assumptions about NaN can change how those compare.
fn abs_bits(x: vec4f) -> vec4u { return bitcast<vec4u>(x) & vec4u(0x7FFFFFFFu); }

// Rounds to float16, to the nearest with ties to even. A GPU's own conversion may round otherwise.
fn to_f16_bits(x: vec4f) -> vec4u {
    let bits = abs_bits(x);
    let normal = (bits - 0x38000000u + 0xFFFu + ((bits >> vec4u(13u)) & vec4u(1u))) >> vec4u(13u);
    let subnormal = vec4u(round(min(abs(x), vec4f(1.0)) * 16777216.0));
    let finite = select(min(normal, vec4u(0x7C00u)), subnormal, bits < vec4u(0x38800000u));
    let signs = (bitcast<vec4u>(x) >> vec4u(16u)) & vec4u(0x8000u);
    return select(finite, vec4u(0x7E00u), bits > vec4u(0x7F800000u)) | signs;
}

fn source(is_value: bool, start: u32, quad: u32) -> vec4f {
    return select(k_quad(start, quad), v_quad(start, quad), is_value);
}

fn run(group: u32, thread: u32) {
    let job = group * THREADS + thread;
    let row = job / (2u * piece.count);
    if row >= step.tokens { return; }
    let head = job / 2u % piece.count;
    let is_value = job % 2u == 1u;
    let start = row * {{ padded(heads.kv_count * heads.size) }}u + (piece.first + head) * SIZE;
    let at = key_start(rows[row].table, rows[row].positions, head) + job % 2u * WORDS;

    var is_faulty = false;
    for (var quad = 0u; quad < QUADS; quad++) {
        is_faulty |= any(abs_bits(v_quad(start, quad)) >= abs_bits(vec4f({{ value_limit }}f)));
    }
    if is_faulty {  // as float32 or as two float16, these bits are NaN
        for (var i = 0u; i < WORDS; i++) { cache[at + i] = select(0x7FFF7FFFu, 0u, is_value); }
        return;
    }
{% if heads.kv_type == "q8" %}
    for (var first = 0u; first < QUADS; first += 8u) {
        let end = min(first + 8u, QUADS);
        var largest = vec4u();
        for (var quad = first; quad < end; quad++) {
            largest = max(largest, abs_bits(source(is_value, start, quad)));
        }
        let absmax = bitcast<f32>(max(max(largest.x, largest.y), max(largest.z, largest.w)));
        cache[at + QUADS + first / 8u] = bitcast<u32>(absmax / 127.0);
        for (var quad = first; quad < end; quad++) {
            let integers = vec4i(round(source(is_value, start, quad) * (127.0 / max(absmax, 1e-30))));
            let bytes = (bitcast<vec4u>(integers) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
            cache[at + quad] = bytes.x | bytes.y | bytes.z | bytes.w;
        }
    }
{% else %}
    for (var quad = 0u; quad < QUADS; quad++) {
  {% if heads.kv_type == "f16" %}
        let rounded = to_f16_bits(source(is_value, start, quad));
        cache[at + 2u * quad] = rounded.x | (rounded.y << 16u);
        cache[at + 2u * quad + 1u] = rounded.z | (rounded.w << 16u);
  {% else %}
        let words = bitcast<vec4u>(source(is_value, start, quad));
        for (var i = 0u; i < 4u; i++) { cache[at + 4u * quad + i] = words[i]; }
  {% endif %}
    }
{% endif %}
}
