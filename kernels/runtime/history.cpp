#include "runtime/history.h"

#include <algorithm>

#include "runtime/check.h"
#include "runtime/platform.h"

namespace moesplit {

History::History(int states, int rows, int width) : states(states), rows(rows), width(width) {
  Require(states > 0 && rows > 0 && rows <= 1 << 12 && width > 0 && width <= 1 << 20,
          "a history cannot have ", states, " states of ", rows, " rows of ", width);
  memory = Reserve(states * StateFloats() * sizeof(float));
}

void PastRows::Remember(Pool& pool, const Step& step) const {
  for (int token = 0; token < step.tokens(); ++token) {
    if (step.state_writes[token] < 0) continue;
    float* state = history.State(step.state_writes[token]);
    ForEachRow(pool, history.rows, CeilDiv(history.width, 4), [&](size_t age) {
      float* out = state + age * history.width;
      const float* row = Row(step, token, static_cast<int>(age));
      row ? std::copy_n(row, history.width, out) : std::fill_n(out, history.width, 0.0f);
    });
  }
}

}  // namespace moesplit
