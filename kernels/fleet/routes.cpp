#include "fleet/routes.h"

#include <algorithm>
#include <tuple>

#include "runtime/check.h"

namespace moesplit {

Table::Table(std::vector<std::shared_ptr<Link>> node_links, std::vector<double> node_weights,
             std::vector<std::vector<int>> nodes_by_expert)
    : links(std::move(node_links)),
      weights(std::move(node_weights)),
      choices(std::move(nodes_by_expert)) {
  Require(weights.size() == links.size() && !choices.empty(), "the table is incomplete");
  for (const std::vector<int>& nodes : choices) {
    Require(!nodes.empty(), "an expert has no node");
    for (const int node : nodes) Require(node >= 0 && node < std::ssize(links), "no node ", node);
  }
  if (std::ranges::count(choices, choices[0]) == experts()) whole = choices[0];
}

std::vector<int> Table::Owners(std::span<const int32_t> ids, bool gathers) const {
  std::vector<int> counts(experts()), used;
  for (const int32_t id : ids) {
    Require(id >= -1 && id < experts(), "expert ", id, " does not exist");
    if (id >= 0 && counts[id]++ == 0) used.push_back(id);  // -1 is an empty slot
  }
  // Experts without a choice go first, and then the busiest.
  std::ranges::sort(used, {}, [&](int e) { return std::tuple(choices[e].size(), -counts[e], e); });
  std::vector<int> owners(experts(), -1);
  std::vector<double> loads(links.size());
  for (const int expert : used) {
    const int cost = kWeightsInTokens + counts[expert];
    const auto finish = [&](int node) {
      return std::pair(gathers && loads[node] == 0, (loads[node] + cost) / weights[node]);
    };
    owners[expert] = std::ranges::min(choices[expert], {}, finish);
    loads[owners[expert]] += cost;
  }
  return owners;
}

const Table& Routes::TableOf(int layer) {
  const auto found = tables_.find(layer);
  if (found != tables_.end()) return found->second;
  return tables_.emplace(layer, MakeTable(layer)).first->second;
}

}  // namespace moesplit
