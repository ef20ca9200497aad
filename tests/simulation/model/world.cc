#include "simulation/model/world.h"

namespace tensorferry::simulation {

void World::At(Time when, Event event) {
  if (!stopped_) events_.emplace(std::max(when, now_), std::move(event));
}

void World::RunFor(Duration span) {
  const Time end = now_ + span;
  while (failure_.empty() && !events_.empty() && events_.begin()->first <= end) {
    const auto next = events_.extract(events_.begin());
    now_ = next.key();
    next.mapped()();
  }
  now_ = end;
}

void World::Stop() {
  stopped_ = true;
  events_.clear();
}

void World::Print(std::string_view line) const {
  fmt::print("{:10.6f} {}\n", base::Seconds(now_.time_since_epoch()), line);
}

}  // namespace tensorferry::simulation
