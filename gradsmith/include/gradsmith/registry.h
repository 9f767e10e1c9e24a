// Maps operator names to maker factories. backend.cpp defines the table.
#pragma once

#include <gradsmith/grad_maker.h>

#include <memory>

namespace gradsmith {

using MakerFactory = std::unique_ptr<GradMaker> (*)(Call);

template <typename Maker>
std::unique_ptr<GradMaker> make(Call call) { return std::make_unique<Maker>(std::move(call)); }

void add_maker(const char* op, MakerFactory factory);

template <typename Maker>
struct Registered {
  explicit Registered(const char* op) { add_maker(op, make<Maker>); }
};

}  // namespace gradsmith
