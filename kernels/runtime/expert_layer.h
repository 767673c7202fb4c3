// One layer's experts: a cache of repacked ones over the file that holds them all.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/check.h"
#include "runtime/cpu.h"
#include "runtime/file.h"
#include "runtime/packing.h"
#include "runtime/shared_region.h"

namespace moesplit {

// Part `index` of `count` of every expert's width. The default is all of it.
struct Strip {
  static constexpr int kMaxCount = 256;

  bool operator==(const Strip&) const = default;

  int index = 0, count = 1;
};

// Where a tensor of [experts][rows][columns] lies.
struct StoredMatrix {
  std::string type;
  std::shared_ptr<const File> file;  // null if each expert has a file of its own
  int64_t offset, expert_stride;
  std::span<const std::byte> grid;  // see Packing
  std::vector<float> bias;          // empty, or [experts][rows]
  std::vector<float> scales = {};   // empty, or a factor on each expert's products
};

enum Role { kGate, kUp, kDown };

class ExpertLayer {
 public:
  // The rows of gate and up, which are columns of down, that one expert has in a strip.
  struct Slice {
    int expert, first, width;
    const std::byte* resident;  // null if it has to be read from the file
    const File* own_file = nullptr;
  };

  using Files = std::vector<std::unique_ptr<const File>>;
  // Gives each of these experts' own file, and may take long. It throws Unreadable.
  using Opener = std::function<Files(const std::vector<int>& experts, bool is_awaited)>;

  ExpertLayer(std::shared_ptr<Cpu> cpu, int experts, int hidden, int width,
              std::array<StoredMatrix, 3> matrices, Gating gating);

  int experts() const { return static_cast<int>(places_.size()); }
  int hidden() const { return hidden_; }
  const Gating& gating() const { return gating_; }
  // If not, the gate is a matrix without rows.
  bool has_gate() const { return gating_.activation != Activation::kSquaredRelu; }
  const Packing& packing(Role role) const { return packings_[role]; }

  // The memory that an expert takes when it is resident.
  size_t Bytes(int expert, Strip strip) const;

  // These five take the Cpu's lock only briefly, and are for one thread at a time.
  // Evicts every expert, and has later loads take this strip.
  void Reset(Strip strip);
  // Reads on threads of its own. Throws std::runtime_error if the file cannot be read.
  void Load(const std::vector<int>& experts);
  void Evict(int expert);
  // Whether the file still holds what is resident of an expert. Throws as Load does.
  bool MatchesFile(int expert) const;
  // Moves the resident experts to a memory file, where later loads go too. They take SharedBytes of
  // it, from `offset` on. A second call does nothing.
  void Share(int file, int64_t offset);
  size_t SharedBytes() const { return SharedRegion::Bytes(experts(), Bytes(0, {})); }

  // Whole experts from the file, side by side, as they would be resident. Any thread may call it.
  void Read(const std::vector<int>& experts, int threads, std::span<std::byte> out) const;

  // Needs the Cpu's lock held for as long as the slice is used.
  Slice SliceOf(int expert, Strip strip) const;

  int Rows(const Slice& slice, Role role) const {
    return role == kDown ? hidden_ : role == kUp || has_gate() ? slice.width : 0;
  }
  int Columns(const Slice& slice, Role role) const { return role == kDown ? slice.width : hidden_; }
  int Panels(const Slice& slice, Role role) const { return CeilDiv(Rows(slice, role), kPanelRows); }
  size_t PanelBytes(const Slice& slice, Role role) const {
    return packings_[role].format().PanelBytes(Columns(slice, role));
  }
  // From the start of a resident slice.
  size_t PanelOffset(const Slice& slice, Role role, int panel) const;
  // 32 values, or null. Down's bias belongs to the first strip alone.
  const float* Bias(const Slice& slice, Role role, int panel) const;
  float Scale(const Slice& slice, Role role) const {
    return matrices_[role].scales.empty() ? 1 : matrices_[role].scales[slice.expert];
  }

  // Enough for any one panel, in the file's form or repacked.
  size_t spare_bytes() const { return spare_bytes_; }
  // For a layer whose experts each have a file. It must be called before any is read.
  void OpenWith(Opener opener) { opener_ = std::move(opener); }
  // Makes the slices readable, for as long as the result is kept, and starts the disk on them.
  [[nodiscard]] Files Open(std::span<Slice* const> slices, bool is_awaited) const;
  // Reads through `spare`, and says whether that worked.
  [[nodiscard]] bool ReadPanel(const Slice& slice, Role role, int panel, std::byte* spare,
                               std::byte* out) const;

 private:
  // Resident slices of one size, side by side with no gaps, so that they keep their huge pages and
  // take no more memory than their bytes.
  struct Shelf {
    std::shared_ptr<std::byte> memory;
    size_t stride = 0;
    std::vector<int> experts;
  };

  Slice Bounds(int expert, Strip strip) const;
  const File& FileOf(const Slice& slice, Role role) const;
  void Announce(const Slice& slice) const;
  size_t RowBytes(Role role) const;
  [[nodiscard]] bool ReadSlices(const std::vector<int>& experts, Strip strip, int threads,
                                std::byte* out, size_t stride) const;
  Shelf& ShelfFor(size_t bytes);
  // Gives the shelf memory for just so many slices.
  void Fit(const Shelf& shelf, size_t count);
  // Null for an expert that is no longer resident.
  void Place(int expert, std::byte* place);

  std::shared_ptr<Cpu> cpu_;
  int hidden_, width_;
  std::array<StoredMatrix, 3> matrices_;  // with each expert's biases padded to whole panels
  std::vector<Packing> packings_;
  Gating gating_;
  Opener opener_;
  size_t spare_bytes_ = 0;
  Strip strip_;
  std::optional<SharedRegion> shared_;
  std::map<size_t, Shelf> shelves_;
  std::vector<std::byte*> places_;  // null for an expert that is not resident
};

}  // namespace moesplit
