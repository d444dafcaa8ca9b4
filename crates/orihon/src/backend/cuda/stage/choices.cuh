// The experts that each row of a step has chosen, and where its copies for them lie.

struct Choice {
  int expert;
  int turn;  // among the rows that chose it, in no fixed order
  float weight;
};

struct Choices {
  Choice* of_rows;  // [row][chosen], best first
  int* starts;      // the first gathered row of each expert
  const int* live;  // rows from this one on only pad the step, and choose nothing
  int chosen;       // at most 32

  // Lane i gets choice i of a row, or else its last. These two read past the multiprocessor's
  // cache, which may be stale until `await_earlier`.
  DEVICE Choice own(int row) const {
    const Choice& own = of_rows[row * chosen + min(int(threadIdx.x % 32), chosen - 1)];
    return {__ldcg(&own.expert), __ldcg(&own.turn), __ldcg(&own.weight)};
  }
  DEVICE int place(Choice choice) const { return __ldcg(starts + choice.expert) + choice.turn; }
};
