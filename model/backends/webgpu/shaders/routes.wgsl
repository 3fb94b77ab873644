// A route is one token's visit to one expert, numbered token * used + rank.

struct Choice { expert: u32, share: f32 }
struct Tile { expert: u32, start: u32, count: u32 }
// Each expert has a stretch of `routes` to itself, which `tiles` cut into the inputs of one job each.
struct Sorted { count: u32, tiles: array<Tile, {{ routing.tiles }}>, routes: array<u32> }
