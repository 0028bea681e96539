"""The time, memory and disk that a run or a render will need, measured on random weights of the real size."""
