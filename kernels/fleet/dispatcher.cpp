#include "fleet/dispatcher.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "runtime/check.h"
#include "runtime/clock.h"

namespace moesplit {
namespace {

constexpr size_t kSpareAttempts = 4;  // beyond one for each node

// What one node has computed for in one exchange.
struct Effort {
  std::shared_ptr<Link> link;
  int64_t compute_ns = 0;
};

// Moves tokens towards the nodes that finished first, since other work may slow a machine.
void AdjustPaces(const std::vector<Effort>& efforts) {
  double log_sum = 0;
  for (const Effort& effort : efforts) log_sum += std::log(effort.compute_ns + 1.0);
  const double usual_ns = std::exp(log_sum / efforts.size());
  for (const auto& [link, compute_ns] : efforts) {
    link->pace = std::clamp(link->pace * std::sqrt(usual_ns / (compute_ns + 1.0)), 0.5, 2.0);
  }
}

// Some rows of an array. Only rows with gaps between them are copied.
ByteSpan SelectRows(const void* array, size_t row_bytes, std::span<const int32_t> rows,
                    Scratch<std::byte>& spare) {
  const auto* from = static_cast<const std::byte*>(array);
  const size_t size = rows.size() * row_bytes;
  if (rows.back() - rows.front() + 1 == std::ssize(rows)) return {from + rows[0] * row_bytes, size};
  std::byte* to = spare.Fit(size);
  for (const int32_t row : rows) to = std::copy_n(from + row * row_bytes, row_bytes, to);
  return {spare.data(), size};
}

}  // namespace

class Dispatcher::Exchange : public Pending {
 public:
  Exchange(Dispatcher& dispatcher, const RoutedTokens& routed)
      : dispatcher_(dispatcher), routed_(routed) {}

  ~Exchange() override {
    for (const Flight& flight : flying_) flight.piece.link->Abandon(flight.ticket);
  }

  void Start() {
    const int64_t started_ns = NowNs();
    Launch(AllOf(routed_), *CoveringRoutes());
    sending_ns_ = NowNs() - started_ns;
  }

  void Receive(float* sums) override {
    const int64_t started_ns = NowNs();
    PartialSums& partial_sums = dispatcher_.partial_sums_;
    partial_sums.Start(routed_.tokens, routed_.width);
    while (!flying_.empty()) ReceiveOldest(sums);
    const size_t count = static_cast<size_t>(routed_.tokens) * routed_.width;
    partial_sums.Finish(std::as_writable_bytes(std::span(sums, count)));

    if (raced_ && losses_ == 0) AdjustPaces(efforts_);
    int64_t slowest_ns = 0;
    for (const Effort& effort : efforts_) slowest_ns = std::max(slowest_ns, effort.compute_ns);
    dispatcher_.experts_ns += slowest_ns;
    dispatcher_.hop_ns += std::max<int64_t>(0, sending_ns_ + NowNs() - started_ns - slowest_ns);
  }

 private:
  struct Flight {
    Piece piece;
    Link::Ticket ticket;
  };

  std::shared_ptr<Routes> CoveringRoutes() const {
    std::shared_ptr<Routes> routes = dispatcher_.routes();
    if (routes->problem) throw Uncovered(*routes->problem);
    return routes;
  }

  // A link has one piece in flight at a time, which bounds the node's buffers.
  void Launch(const Work& work, Routes& routes) {
    std::vector<Piece> pieces = CutIntoPieces(work, routed_, routes, dispatcher_.limits_);
    // The first node last: on this host it shares our core, and takes it as soon as it has work.
    for (auto piece = pieces.rbegin(); piece != pieces.rend(); ++piece) {
      const auto same_link = [&](const Flight& other) { return other.piece.link == piece->link; };
      if (std::ranges::any_of(flying_, same_link)) {
        queued_.push_back(std::move(*piece));
      } else {
        Fly(std::move(*piece));
      }
    }
  }

  void Fly(Piece piece) {
    const Work& work = piece.work;
    const DType dtype = piece.link->compact ? DType::kInt8Blocks : DType::kF32;
    const void* hidden = piece.link->compact ? PackedHidden() : routed_.hidden;
    const Link::Ticket ticket = piece.link->Send({
        .layer = routed_.layer,
        .top_k = routed_.top_k,
        .hidden =
            SelectRows(hidden, RowBytes(dtype, routed_.width), work.rows, dispatcher_.hidden_),
        .ids = std::as_bytes(std::span(work.ids)),
        .weights = SelectRows(routed_.weights, routed_.top_k * sizeof(float), work.rows,
                              dispatcher_.weights_),
        .dtype = dtype,
        .sum_dtype = piece.sum_dtype,
        .strip = work.strip,
    });
    flying_.push_back({std::move(piece), ticket});
  }

  const void* PackedHidden() {
    if (packed_.empty()) {
      packed_.resize(routed_.tokens * RowBytes(DType::kInt8Blocks, routed_.width));
      PackBlocks(routed_.hidden, routed_.tokens, routed_.width, packed_.data());
    }
    return packed_.data();
  }

  void ReceiveOldest(float* sums) {
    const Flight& oldest = flying_.front();
    const size_t sum_bytes =
        oldest.piece.work.rows.size() * RowBytes(oldest.piece.sum_dtype, routed_.width);
    const auto response = oldest.piece.link->Receive(oldest.ticket, sum_bytes);
    Piece piece = std::move(flying_.front().piece);
    flying_.erase(flying_.begin());
    if (!response) return SendAgain(std::move(piece));

    Count(piece, response->compute_ns);
    Add(piece, response->sums, sums);
    if (std::optional<Piece> next = TakeQueued(piece.link)) Fly(std::move(*next));
  }

  std::optional<Piece> TakeQueued(const std::shared_ptr<Link>& link) {
    const auto found = std::ranges::find(queued_, link, &Piece::link);
    if (found == queued_.end()) return std::nullopt;
    Piece piece = std::move(*found);
    queued_.erase(found);
    return piece;
  }

  void Count(const Piece& piece, int64_t compute_ns) {
    auto effort = std::ranges::find(efforts_, piece.link, &Effort::link);
    if (effort == efforts_.end()) effort = efforts_.insert(effort, {piece.link});
    effort->compute_ns += compute_ns;
    piece.link->timings().cost += CostOf(piece.work);
    raced_ |= piece.racing;
  }

  void Add(const Piece& piece, ByteSpan part, float* sums) {
    if (!piece.work.whole || piece.sum_dtype != DType::kF32) {
      return dispatcher_.partial_sums_.Add(piece.work.rows, part, piece.sum_dtype);
    }
    const size_t width = routed_.width, row_bytes = width * sizeof(float);
    for (size_t i = 0; i < piece.work.rows.size(); ++i) {
      std::memcpy(sums + piece.work.rows[i] * width, &part[i * row_bytes], row_bytes);
    }
  }

  // With all that was queued behind it.
  void SendAgain(Piece piece) {
    const std::shared_ptr<Link> link = piece.link;
    std::vector<Work> lost = {std::move(piece.work)};
    while (std::optional<Piece> next = TakeQueued(link)) lost.push_back(std::move(next->work));

    dispatcher_.Reroute();
    const std::shared_ptr<Routes> routes = CoveringRoutes();
    const size_t strips = routes->strips.size();
    const size_t nodes = strips > 0 ? strips : routes->TableOf(routed_.layer).links.size();
    if (++losses_ > nodes + kSpareAttempts) {
      throw NodesFailing(Text("node after node fails in layer ", routed_.layer, "; the last ",
                              link->problem().value_or("")));
    }
    for (const Work& work : lost) {
      if (strips > 0 && static_cast<size_t>(work.strip.count) != strips) {
        throw Uncovered("the split by width changed during the exchange");
      }
      Launch(work, *routes);
    }
  }

  Dispatcher& dispatcher_;
  const RoutedTokens routed_;
  std::vector<Flight> flying_;  // the oldest first
  std::vector<Piece> queued_;
  std::vector<std::byte> packed_;
  std::vector<Effort> efforts_;
  bool raced_ = false;
  size_t losses_ = 0;
  int64_t sending_ns_ = 0;
};

std::unique_ptr<Pending> Dispatcher::Send(const RoutedTokens& routed) {
  ++exchanges;
  auto exchange = std::make_unique<Exchange>(*this, routed);
  exchange->Start();
  return exchange;
}

std::shared_ptr<Routes> Dispatcher::routes() const {
  std::lock_guard lock(mutex_);
  return routes_;
}

void Dispatcher::set_routes(std::shared_ptr<Routes> routes) {
  std::lock_guard lock(mutex_);
  routes_.swap(routes);  // the old ones are freed outside the lock
}

}  // namespace moesplit
