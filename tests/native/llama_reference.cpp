// Asks llama.cpp's library for logits or token ids. tests/support/models/llama.py builds and runs
// it.
//
//   logits MODEL PREFILL  reads int32 ids, and writes f32 logits for each. The first PREFILL ids
//                         are one batch, and the others are decoded one by one.
//   tokens MODEL          reads texts that each end with a zero byte, and writes a line of ids
//   each.
#include <llama.h>

#include <cstdio>
#include <iostream>
#include <string>
#include <vector>

namespace {

int WriteLogits(llama_model* model, int prefill) {
  std::vector<llama_token> ids;
  for (llama_token id; std::fread(&id, sizeof(id), 1, stdin) == 1;) ids.push_back(id);
  const int total = static_cast<int>(ids.size());
  llama_context_params settings = llama_context_default_params();
  settings.n_ctx = settings.n_batch = settings.n_ubatch = total;
  settings.n_threads = settings.n_threads_batch = 1;
  settings.type_k = settings.type_v = GGML_TYPE_F32;
  settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
  llama_context* context = llama_init_from_model(model, settings);
  if (context == nullptr) return 1;

  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  llama_batch batch = llama_batch_init(total, 0, 1);
  for (int first = 0; first < total; first += batch.n_tokens) {
    batch.n_tokens = first == 0 ? prefill : 1;
    for (int i = 0; i < batch.n_tokens; ++i) {
      batch.token[i] = ids[first + i];
      batch.pos[i] = first + i;
      batch.n_seq_id[i] = batch.logits[i] = 1;
      batch.seq_id[i][0] = 0;
    }
    if (llama_decode(context, batch) != 0) return 1;
    std::fwrite(llama_get_logits(context), sizeof(float), batch.n_tokens * vocabulary, stdout);
  }
  return 0;
}

int WriteTokens(const llama_vocab* vocabulary) {
  for (std::string text; std::getline(std::cin, text, '\0');) {
    std::vector<llama_token> ids(3 * text.size() + 8);
    const int count =
        llama_tokenize(vocabulary, text.data(), text.size(), ids.data(), ids.size(), false, true);
    for (int i = 0; i < count; ++i) std::cout << ids[i] << " ";
    std::cout << "\n";
  }
  return 0;
}

}  // namespace

int main(int, char** arguments) {
  llama_backend_init();
  llama_model_params settings = llama_model_default_params();
  settings.n_gpu_layers = 0;
  settings.vocab_only = std::string(arguments[1]) == "tokens";
  llama_model* model = llama_model_load_from_file(arguments[2], settings);
  if (model == nullptr) return 1;
  return settings.vocab_only ? WriteTokens(llama_model_get_vocab(model))
                             : WriteLogits(model, std::stoi(arguments[3]));
}
