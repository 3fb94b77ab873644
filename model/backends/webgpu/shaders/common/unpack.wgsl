// `dequantize(row, unit)` returns the sixteen weights from 16 * unit on, four to a column.
// `weights.py` has the layout.

{{ uniform("piece", "Piece") }}
{{ read("weights", "array<vec4u>") }}

const UNITS = {{ layout.units }}u;
{% set starts, coding = layout.starts, layout.coding %}

fn word(start: u32, index: u32) -> u32 {
    return weights[start + index / 4u][index % 4u];
}

fn half(start: u32, index: u32) -> f32 {
    return unpack2x16float(word(start, index / 2u))[index % 2u];
}

fn signed_byte(start: u32, index: u32) -> f32 {
    return f32(bitcast<i32>(word(start, index / 4u) << (24u - index % 4u * 8u)) >> 24u);
}

// Unpacks sixteen integers of `width` bits into a byte each. Within each `span` vectors, the integers in the
// lowest bits of all the bytes come first.
fn plane(start: u32, unit: u32, width: u32, span: u32) -> vec4u {
    let planes = 8u / width;
    let packed = weights[start + unit / (span * planes) * span + unit % span];
    return (packed >> vec4u(unit / span % planes * width)) & vec4u(((1u << width) - 1u) * 0x01010101u);
}

// Turns four integers, a byte each, into the values that they stand for before scaling.
fn levels(four: u32) -> vec4f {
    let bytes = (vec4u(four) >> vec4u(0u, 8u, 16u, 24u)) & vec4u(255u);
{% if coding and coding.table %}
    let table = vec4u({{ coding.table | join("u, ") }}u);
    let words = vec4u(table[bytes.x / 4u], table[bytes.y / 4u], table[bytes.z / 4u], table[bytes.w / 4u]);
    return vec4f(bitcast<vec4i>(words << (vec4u(24u) - bytes % 4u * 8u)) >> vec4u(24u));
{% else %}
    return vec4f(bytes) - {{ coding.zero if coding else 0 }}.0;
{% endif %}
}

fn dequantize(row: u32, unit: u32) -> mat4x4f {
    let base = row * {{ layout.row_vectors }}u;
{% if layout.type.name == "F32" %}
    return mat4x4f({% for i in range(4) %}bitcast<vec4f>(weights[base + unit * 4u + {{ i }}u]), {% endfor %});
{% elif layout.type.is_float %}
    let a = weights[base + unit * 2u];
    let b = weights[base + unit * 2u + 1u];
    return mat4x4f(widened(a.xy), widened(a.zw), widened(b.xy), widened(b.zw));
{% else %}
    let block = unit / {{ layout.type.block_size // 16 }}u;
    var integers = plane(base + {{ starts.q }}u, unit, {{ coding.low[0] }}u, {{ coding.low[1] // 16 }}u);
  {% if coding.high %}
    let high = plane(base + {{ starts.qh }}u, unit, {{ coding.high[0] }}u, {{ coding.high[1] // 16 }}u);
    integers |= high << vec4u({{ coding.low[0] }}u);
  {% elif "qh" in starts %}
    let fifth = vec4u(word(base + {{ starts.qh }}u, block)) >> (vec4u(0u, 1u, 2u, 3u) + unit % 2u * 4u);
    integers |= (fifth & vec4u(0x01010101u)) << vec4u(4u);
  {% endif %}
  {% if "e" in starts %}
    var scale = bitcast<f32>(extractBits(word(base + {{ starts.e }}u, block / 4u), block % 4u * 8u, 8u) << 23u);
  {% else %}
    var scale = half(base + {{ starts.d }}u, block);
  {% endif %}
    var offset = vec4f({% if "m" in starts %}half(base + {{ starts.m }}u, block){% endif %});
  {% if "scales" in starts %}
    let run = unit / {{ 16 // layout.block["scales"].itemsize }}u;
    scale *= signed_byte(base + {{ starts.scales }}u, run);
  {% endif %}
  {% if "packed_scales" in starts %}
    let nibbles = word(base + {{ starts.packed_scales }}u, unit / 4u) >> (unit % 4u * 8u);
    scale *= f32(nibbles & 15u);
    offset -= half(base + {{ starts.dmin }}u, block) * f32((nibbles >> 4u) & 15u);
  {% elif "minimums" in starts %}
    offset -= half(base + {{ starts.dmin }}u, block) * signed_byte(base + {{ starts.minimums }}u, run);
  {% endif %}
    return mat4x4f({% for i in range(4) %}scale * levels(integers[{{ i }}]) + offset, {% endfor %});
{% endif %}
}

// Converts four 16-bit floats to float32.
fn widened(pairs: vec2u) -> vec4f {
{% if layout.type.name == "BF16" %}
    return bitcast<vec4f>((pairs.xxyy << vec4u(16u, 0u, 16u, 0u)) & vec4u(0xFFFF0000u));
{% else %}
    return vec4f(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
{% endif %}
}
