#include "channel/tcp/pull.h"

namespace tensorferry::channel::tcp {

void Pull(FetchQueue& queue, Stream& stream) {
  std::deque<FetchQueue::Asked> asked;
  const auto return_all = [&] {
    for (; !asked.empty(); asked.pop_back()) queue.Return(asked.back(), false);
  };
  try {
    for (std::vector<Piece> fresh; queue.TakePieces(asked, fresh); fresh.clear()) {
      if (!fresh.empty()) stream.Write(std::as_bytes(std::span(fresh)));
      FetchQueue::Asked& next = asked.front();
      Piece answer;
      stream.Read(std::as_writable_bytes(std::span(&answer, 1)));
      const bool is_gone = answer == Piece{next.piece.offer, next.piece.offset, 0};
      if (!is_gone && answer != next.piece) throw Corrupt("it sent what was not asked for");
      if (!is_gone) stream.Read(next.place, next.done);
      queue.Return(next, is_gone);
      asked.pop_front();
    }
  } catch (...) {
    return_all();
    throw;
  }
  return_all();
}

}  // namespace tensorferry::channel::tcp
