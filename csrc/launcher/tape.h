// The arithmetic of a traced plan, and its guards. torch_vidrial/runtime/symbols.py writes it.
#pragma once

#include <algorithm>
#include <cmath>
#include <tuple>
#include <vector>

namespace vidrial::launcher {

enum class Operation { constant, add, sub, mul, truediv, floordiv, min, max, lt, le, eq, ne };

// The Operation, the places of its two operands among the values, and a constant's value.
using Instruction = std::tuple<int, int, int, double>;

// Doubles hold integers below this exactly, and round their quotients down as Python does.
constexpr double largest_exact = 0x1p52;

// Each instruction appends a value. False if a comparison fails, or a result may be inexact.
inline bool evaluate(const std::vector<Instruction>& tape, std::vector<double>& values) {
  for (const auto& [operation, first, second, constant] : tape) {
    const double a = values[first], b = values[second];
    double value = 0;
    bool holds = true;
    switch (Operation(operation)) {  // clang-format off
      case Operation::constant: values.push_back(constant); continue;
      case Operation::add: value = a + b; break;
      case Operation::sub: value = a - b; break;
      case Operation::mul: value = a * b; break;
      case Operation::truediv: value = a / b; break;
      case Operation::floordiv: value = std::floor(a / b); break;
      case Operation::min: value = std::min(a, b); break;
      case Operation::max: value = std::max(a, b); break;
      case Operation::lt: holds = a < b; break;
      case Operation::le: holds = a <= b; break;
      case Operation::eq: holds = a == b; break;
      case Operation::ne: holds = a != b; break;
    }  // clang-format on
    if (!holds || !(std::abs(value) < largest_exact)) return false;
    values.push_back(value);
  }
  return true;
}

}  // namespace vidrial::launcher
