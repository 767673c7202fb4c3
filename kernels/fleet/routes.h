// Where each expert's work can go at one moment. The fleet replaces a Routes, and never changes it.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "fleet/link.h"

namespace moesplit {

// What reading an expert's weights costs, in tokens: below that a node waits for its memory.
constexpr int kWeightsInTokens = 6;

// One layer's routes. A node is an index into `links`.
struct Table {
  // `nodes_by_expert` lists those that may compute each expert, of which there is at least one.
  Table(std::vector<std::shared_ptr<Link>> node_links, std::vector<double> node_weights,
        std::vector<std::vector<int>> nodes_by_expert);

  int experts() const { return static_cast<int>(choices.size()); }
  // For each expert that `ids` names, its node in this step. Replicas get even work, or with
  // `gathers` as few of them as possible get any.
  std::vector<int> Owners(std::span<const int32_t> ids, bool gathers) const;

  std::vector<std::shared_ptr<Link>> links;
  std::vector<double> weights;
  std::vector<std::vector<int>> choices;
  std::vector<int> whole;  // those that can do the whole layer, if the others can do none of it
};

class Routes {
 public:
  Routes(std::optional<std::string> outage, std::vector<std::shared_ptr<Link>> strip_links)
      : problem(std::move(outage)), strips(std::move(strip_links)) {}
  virtual ~Routes() = default;

  // Made on first use, so that a failover waits only for the layer that it is in.
  const Table& TableOf(int layer);

  const std::optional<std::string> problem;         // why some expert has no node
  const std::vector<std::shared_ptr<Link>> strips;  // with a split by width, each strip's link

 protected:
  virtual Table MakeTable(int layer) = 0;

 private:
  std::map<int, Table> tables_;
};

}  // namespace moesplit
