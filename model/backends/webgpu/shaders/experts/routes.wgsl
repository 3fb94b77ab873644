// A route is one token's visit to one expert, numbered token * used + rank.

struct Choice { expert: u32, weight: f32 }
struct Tile { expert: u32, start: u32, count: u32 }
// Each expert has a range of `routes` to itself. A tile is the part of a range that one matmul job takes.
struct Sorted { count: u32, tiles: array<Tile, {{ routing.tiles }}>, routes: array<u32> }
