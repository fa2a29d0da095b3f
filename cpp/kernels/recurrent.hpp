// One direction of a recurrent layer: a loop over time around a fused cell.
//
// The input is projected `chunk` steps at a time into `gates`, one row of slots per step and batch
// item. A slot is one gate, padded to whole vectors. The cell then adds the state's share, and
// updates the state in place. Weights and biases are packed (see tile.hpp) slot by slot.
#pragma once

#include "matmul.hpp"

namespace gb {
namespace {

struct RecurrentShape {
  int steps, batch, inputs, hidden, chunk;
  int x_row, x_step, y_step, y_batch;

  GB_INLINE constexpr int slot() const { return whole_vectors(hidden); }
};

// Stores a product plus `addend`, whose rows lie `addend_row` floats apart.
struct AddInto {
  static constexpr bool kShort = true;
  float* out;
  int out_row;
  const float* addend;
  int addend_row;

  template <class Lanes>
  GB_INLINE void operator()(int row, int column, Lanes, Vec sum) const {
    store(out + row * out_row + column, sum + load(addend + row * addend_row + column));
  }
};

// Adds `state` times `weights` to `slots` slots of each batch item's gates.
template <class Tiles>
GB_INLINE void add_state(const RecurrentShape& s, const float* state, int state_row,
                         const float* weights, float* gates, int gates_row, int slots) {
  const MatMulShape product{s.batch, slots * s.slot(), s.hidden, s.batch, state_row, 1, 0, 1, 0, 0};
  multiply<Tiles>(product, state, weights, AddInto{gates, gates_row, gates, gates_row});
}

// Copies a state, or zeroes it when there is none to start from.
GB_INLINE void start_state(const RecurrentShape& s, const float* initial, float* state) {
  for (int i = 0; i < s.batch * s.hidden; ++i) state[i] = initial ? initial[i] : 0.0f;
}

template <class Tiles, class F>
struct Rnn {
  static constexpr int kSlots = 1, kInputSlots = 1;
  const float* weights;
  F f;

  GB_INLINE void start(const RecurrentShape&) const {}
  GB_INLINE void mix(const RecurrentShape& s, const float* h, float* gates) const {
    add_state<Tiles>(s, h, s.hidden, weights, gates, s.slot(), 1);
  }
  template <class Lanes>
  GB_INLINE Vec next(const RecurrentShape&, const float* gate, const float*, int, int, Lanes) const {
    return f(load(gate));
  }
};

// Slots: input, output, forget, cell. Peepholes: input, output, forget.
template <class Tiles, bool kPeepholes, bool kCoupled, class F, class G, class H>
struct Lstm {
  static constexpr int kSlots = 4, kInputSlots = 4;
  const float* weights;
  const float* peepholes;
  const float* initial_c;
  float* c;
  F f;
  G g;
  H squash;

  GB_INLINE void start(const RecurrentShape& s) const { start_state(s, initial_c, c); }
  GB_INLINE void mix(const RecurrentShape& s, const float* h, float* gates) const {
    add_state<Tiles>(s, h, s.hidden, weights, gates, kSlots * s.slot(), kSlots);
  }
  template <class Lanes>
  GB_INLINE Vec next(const RecurrentShape& s, const float* gates, const float*, int item, int unit,
                     Lanes lanes) const {
    const auto gate = [&](int slot, Vec cell) GB_INLINED {
      const Vec sum = load(gates + slot * s.slot());
      return f(kPeepholes ? sum + cell * load(peepholes + slot * s.slot() + unit) : sum);
    };
    float* memory = c + item * s.hidden + unit;
    const Vec before = load(memory, lanes);
    const Vec input = gate(0, before);
    const Vec forget = kCoupled ? 1.0f - input : gate(2, before);
    const Vec after = forget * before + input * g(load(gates + 3 * s.slot()));
    store(memory, after, lanes);
    return gate(1, after) * squash(after);
  }
};

// Slots: the candidate's share of the input, update, reset, and the candidate's share of the state.
// With `kLinearBeforeReset` the state's weights are one matrix for the last three slots; without,
// one for each gate, since the candidate's has to wait for the reset gate.
template <class Tiles, bool kLinearBeforeReset, class F, class G>
struct Gru {
  static constexpr int kSlots = 4, kInputSlots = 3;
  const float* weights;
  const float* candidate_bias;
  F f;
  G g;

  GB_INLINE void start(const RecurrentShape&) const {}
  GB_INLINE void mix(const RecurrentShape& s, const float* h, float* gates) const {
    const int slot = s.slot(), row = kSlots * slot;
    const auto set_last_slot = [&](auto value) GB_INLINED {
      for (int item = 0; item < s.batch; ++item) {
        for_each_vector(s.hidden, [&](int unit, auto lanes) GB_INLINED {
          store(gates + item * row + 3 * slot + unit, value(item, unit, lanes));
        });
      }
    };
    if constexpr (kLinearBeforeReset) {
      set_last_slot([&](int, int unit, auto) GB_INLINED { return load(candidate_bias + unit); });
      add_state<Tiles>(s, h, s.hidden, weights, gates + slot, row, 3);
    } else {
      const int matrix = slot * s.hidden;
      for (int gate = 0; gate < 2; ++gate) {
        add_state<Tiles>(s, h, s.hidden, weights + gate * matrix, gates + (gate + 1) * slot, row, 1);
      }
      set_last_slot([&](int item, int unit, auto lanes) GB_INLINED {
        const Vec reset = f(load(gates + item * row + 2 * slot + unit));
        return reset * load(h + item * s.hidden + unit, lanes);
      });
      add_state<Tiles>(s, gates + 3 * slot, row, weights + 2 * matrix, gates, row, 1);
    }
  }
  template <class Lanes>
  GB_INLINE Vec next(const RecurrentShape& s, const float* gates, const float* h, int, int unit,
                     Lanes lanes) const {
    const auto slot = [&](int index) GB_INLINED { return load(gates + index * s.slot()); };
    const Vec share = kLinearBeforeReset ? f(slot(2)) * slot(3) : load(candidate_bias + unit);
    const Vec update = f(slot(1));
    return (1.0f - update) * g(slot(0) + share) + update * load(h, lanes);
  }
};

// `initial_h`, `y` and `active` may be null. Where `active[step][item]` is false, the state stays
// as it is and the output is zero. Steps go backward when the strides of `x` and `y` are negative.
// Only the first `length` steps are taken, and the rest of `y` repeats the last of them.
template <class Tiles, class Shape, class Cell>
GB_KERNEL void recurrent(Shape shape, const float* x, const float* weights, const float* bias,
                         const bool* active, const float* initial_h, float* h, float* y,
                         float* gates, Cell cell, int length) {
  const RecurrentShape& s = *shape;
  const int row = Cell::kSlots * s.slot(), columns = Cell::kInputSlots * s.slot();
  start_state(s, initial_h, h);
  cell.start(s);
  GB_NO_UNROLL
  for (int first = 0; first < length; first += s.chunk) {
    const int steps = at_most(s.chunk, s.steps - first), rows = steps * s.batch;
    const MatMulShape projection{rows, columns, s.inputs, rows, s.x_row, s.x_step, 0, 1, 0, 0};
    multiply<Tiles>(projection, x + first * s.batch * s.x_row, weights,
                    AddInto{gates, row, bias, 0});
    const int end = at_most(first + steps, length);
    GB_NO_UNROLL
    for (int step = first; step < end; ++step) {
      float* step_gates = gates + (step - first) * s.batch * row;
      cell.mix(s, h, step_gates);
      GB_NO_UNROLL
      for (int item = 0; item < s.batch; ++item) {
        const bool runs = !active || active[step * s.batch + item];
        for_each_vector(s.hidden, [&](int unit, auto lanes) GB_INLINED {
          float* state = h + item * s.hidden + unit;
          Vec next = {};
          if (runs) {
            next = cell.next(s, step_gates + item * row + unit, state, item, unit, lanes);
            store(state, next, lanes);
          }
          if (y) store(y + step * s.y_step + item * s.y_batch + unit, next, lanes);
        });
      }
    }
  }
  if (!y) return;
  for (int step = length; step < s.steps; ++step) {
    for (int item = 0; item < s.batch; ++item) {
      for_each_vector(s.hidden, [&](int unit, auto lanes) GB_INLINED {
        const Vec last = load(h + item * s.hidden + unit, lanes);
        store(y + step * s.y_step + item * s.y_batch + unit, last, lanes);
      });
    }
  }
}

}  // namespace
}  // namespace gb
