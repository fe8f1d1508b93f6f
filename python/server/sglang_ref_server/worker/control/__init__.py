"""Operations on the worker itself: weights, adapters, pausing, memory and profiles."""
