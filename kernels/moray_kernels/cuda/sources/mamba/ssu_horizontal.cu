// SSU `horizontal`: each thread owns a row and keeps its sum, so no lanes have to add up. A warp walks
// across its 32 rows in tiles 128 bytes wide, which pass through shared memory in both directions so that
// memory still sees whole lines.
#include "../recurrent/update.cuh"

namespace moray {
namespace {

constexpr int kStages = 2;
constexpr int kTilePieces = 8;  // of 16 bytes

template <typename State, int N>
__global__ void __launch_bounds__(kUpdateThreads) horizontal_kernel(Update p) {
  constexpr int kPieceColumns = 16 / sizeof(State), kTileColumns = kTilePieces * kPieceColumns,
                kTiles = N / kTileColumns;
  __shared__ uint4 ring[kStages][kUpdateThreads][kTilePieces];
  __shared__ __align__(16) float b[N], c[N];
  begin_long_kernel();
  const RowRun run(p, kUpdateThreads);
  if (skip_padding(p, run.slot, run.token, run.first, run.count)) return;

  // Swizzled, so that neither a walk along a row nor one down a column meets bank conflicts.
  const auto piece_of = [&](int tile, int row, int piece) -> uint4& {
    return ring[tile % kStages][row][piece ^ row % 8];
  };
  const auto for_each_line_piece = [&](int tile, auto move) {
    const int piece = threadIdx.x % 8, first_row = threadIdx.x / 32 * 32 + threadIdx.x % 32 / 8;
    State* memory = p.state_row<State>(run.slot, run.first + first_row) + tile * kTileColumns + piece * kPieceColumns;
#pragma unroll
    for (int down = 0; down < 32; down += 4) {
      if (first_row + down < run.count) move(piece_of(tile, first_row + down, piece), memory + down * N);
    }
  };
  const auto request = [&](int tile) {
    if (tile < kTiles) {
      for_each_line_piece(tile, [](uint4& shared, State* memory) { copy_async(shared_address(&shared), memory); });
    }
    commit_copies();
  };
#pragma unroll
  for (int tile = 0; tile < kStages; ++tile) request(tile);

  const int row = threadIdx.x, position = p.positions[run.token];
  const RowInput input = RowInput::of(p, run.token, run.first + min(row, run.count - 1));
  for (int column = threadIdx.x; column < N; column += kUpdateThreads) {
    b[column] = __bfloat162float(p.b(run.token, run.group)[column]);
    c[column] = __bfloat162float(p.c(run.token, run.group)[column]);
  }
  __syncthreads();

  float y = input.skip;
#pragma unroll 1
  for (int tile = 0; tile < kTiles; ++tile) {
    wait_for_copies<kStages - 1>();
    __syncwarp();
#pragma unroll
    for (int octet = 0; octet < kTileColumns / 8; ++octet) {
      const int column = tile * kTileColumns + 8 * octet;
      Octet state;
      if constexpr (sizeof(State) == 4) {
        uint4 &low = piece_of(tile, row, 2 * octet), &high = piece_of(tile, row, 2 * octet + 1);
        state = input.advance(Octet::from(load_as<float4>(&low), load_as<float4>(&high)), Octet::load(b + column));
        low = bits_as<uint4>(state.quad(0)), high = bits_as<uint4>(state.quad(1));
      } else {
        uint4& piece = piece_of(tile, row, octet);
        state = input.advance(Octet::from<State>(piece), Octet::load(b + column));
        piece = p.narrow<State>(state, run.first + row, column, position);
      }
      y += state.dot(Octet::load(c + column));
    }
    __syncwarp();
    for_each_line_piece(tile, [](uint4& shared, State* memory) { store_as(memory, shared); });
    request(tile + kStages);
  }
  if (row < run.count) p.y[run.token][run.first + row] = __float2bfloat16(y);
}

}  // namespace

void ssu_horizontal(MORAY_UPDATE_PARAMETERS, int block_rows) {
  MORAY_REQUIRE(block_rows == kUpdateThreads) << "a block takes " << kUpdateThreads << " rows";
  const Update p = describe_update(MORAY_UPDATE_ARGUMENTS);
  with_state(state, [&](auto type, auto size) {
    launch(horizontal_kernel<decltype(type), decltype(size)::value>, RowRun::grid(p, block_rows, tokens),
           kUpdateThreads, 0, p);
  });
}

}  // namespace moray

MORAY_EXPORT(ssu_horizontal);
