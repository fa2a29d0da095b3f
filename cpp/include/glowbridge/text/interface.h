// The error codes and types that the C interfaces of all text bundles share.
#ifndef GLOWBRIDGE_TEXT_INTERFACE_H
#define GLOWBRIDGE_TEXT_INTERFACE_H

#include <stddef.h>
#include <stdint.h>

// The error codes of the text functions, which can also return the model's own codes.
#define GLOWBRIDGE_INVALID_UTF8 16
#define GLOWBRIDGE_UNKNOWN_TEXT 17
#define GLOWBRIDGE_EMPTY_TEXT 18
#define GLOWBRIDGE_RUN_TOO_LONG 19
#define GLOWBRIDGE_OUTPUT_TOO_SMALL 20
#define GLOWBRIDGE_WORKSPACE_TOO_SMALL 21
#define GLOWBRIDGE_INVALID_DECODING 22
#define GLOWBRIDGE_TEXT_TOO_LONG 23
#define GLOWBRIDGE_TEXT_TOO_SHORT 24
#define GLOWBRIDGE_NO_PAIRS 31
#define GLOWBRIDGE_UNKNOWN_TOKEN 32
#define GLOWBRIDGE_BAD_ROLES 33
#define GLOWBRIDGE_BAD_CONTENT 34
#define GLOWBRIDGE_AUDIO_TOO_LONG 36
#define GLOWBRIDGE_BAD_SAMPLES 37

// Returns a static string that explains a nonzero status.
static inline const char *glowbridge_describe(int status) {
  switch (status) {
    case 2:  // the model's GLOWBRIDGE_CAPACITY_EXCEEDED
      return "the cache is full: there are more tokens than the model was compiled for";
    case 4:  // the model's GLOWBRIDGE_DIVISION_BY_ZERO
      return "the model divided an integer by zero";
    case GLOWBRIDGE_INVALID_UTF8:
      return "the text is not valid UTF-8";
    case GLOWBRIDGE_UNKNOWN_TEXT:
      return "the text holds something that is not in the vocabulary";
    case GLOWBRIDGE_EMPTY_TEXT:
      return "the text is empty, and the model needs at least one token";
    case GLOWBRIDGE_RUN_TOO_LONG:
      return "the text has over 128 combining marks, or spaces to strip, in a row";
    case GLOWBRIDGE_OUTPUT_TOO_SMALL:
      return "the result doesn't fit its buffer";
    case GLOWBRIDGE_WORKSPACE_TOO_SMALL:
      return "there is too little memory for so long a word, or so many beams and tokens";
    case GLOWBRIDGE_INVALID_DECODING:
      return "decoding needs a temperature and a repetition penalty of 0 or more, a top-p above 0 "
             "and up to 1, a min-p from 0 to 1, at least one beam, a length penalty from -4 to 4, "
             "a known early stopping, and no sampling together with beams";
    case GLOWBRIDGE_BAD_ROLES:
      return "the chat template doesn't take these roles in this order";
    case GLOWBRIDGE_BAD_CONTENT:
      return "a message is blank or holds a phrase that the chat template treats in a way that the "
             "bundle can't; the bundle's notices list these";
    case GLOWBRIDGE_UNKNOWN_TOKEN:
      return "a token id is not one of the vocabulary's";
    case GLOWBRIDGE_TEXT_TOO_LONG:
      return "the text has more tokens than the model takes; split it, or compile with a larger "
             "--capacity, --dim or --shape, or with --truncate right unless it is a translator";
    case GLOWBRIDGE_TEXT_TOO_SHORT:
      return "the text has fewer tokens than the model takes, and the bundle doesn't pad it";
    case GLOWBRIDGE_NO_PAIRS:
      return "the bundle takes one text, and no pair";
    case GLOWBRIDGE_AUDIO_TOO_LONG:
      return "the audio is longer than the model takes; split it at pauses";
    case GLOWBRIDGE_BAD_SAMPLES:
      return "the audio holds a NaN, or a value far outside -1 to 1; divide 16-bit samples by 32768";
    default:
      return "the model found an index out of range";
  }
}

// The memory for a call, all owned by the caller: the model's three regions, and a workspace. The
// workspace may have any alignment. Its size comes from the NAME_*_workspace_size functions.
typedef struct glowbridge_memory {
  const uint8_t *weights;
  uint8_t *mutable_region;
  uint8_t *activations;
  uint8_t *workspace;
  size_t workspace_size;
} glowbridge_memory;

// The same with workers, which may be null, for the functions whose names end in _parallel. Only a
// bundle that was compiled with --threads has those.
typedef struct glowbridge_parallel_memory {
  const uint8_t *weights;
  uint8_t *mutable_region;
  uint8_t *activations;
  uint8_t *workspace;
  size_t workspace_size;
  const struct glowbridge_workers *workers;
} glowbridge_parallel_memory;

// A token, and where it came from.
typedef struct glowbridge_token {
  int32_t id;
  int32_t type_id;    // what a model's token_type_ids input gets, to tell the texts of a pair apart
  int32_t special;    // 1 for a token that the tokenizer puts around the texts, whose offsets are 0
  int32_t text;       // 1 if it came from the second text of a pair, else 0
  size_t start, end;  // its bytes in the text that it came from; `end` is past the last
} glowbridge_token;

// As `max_tokens` or `min_tokens`, this stands for the max_length or min_length of the model's
// generation config, which count the prompt too. A prompt that long gets the default number.
#define GLOWBRIDGE_AS_CONFIGURED UINT32_MAX
#define GLOWBRIDGE_DEFAULT_MAX_TOKENS 64

// When a beam search with N beams ends. The names are those of transformers.
#define GLOWBRIDGE_EARLY_STOPPING_NEVER 0  // once no open sequence can win
#define GLOWBRIDGE_EARLY_STOPPING_FALSE 1  // once N have ended, and all score above the open ones
#define GLOWBRIDGE_EARLY_STOPPING_TRUE 2   // once N have ended

// A token's label, and its bytes in the text. `end` is past the last.
typedef struct glowbridge_tag {
  uint32_t label;  // the index that NAME_label() takes
  uint32_t start, end;
} glowbridge_tag;

// The settings for generation. Start from the bundle's NAME_decoding(), and change what you need.
typedef struct glowbridge_decoding {
  uint32_t max_tokens;   // the most new tokens to generate
  int32_t stop_token;    // ends the text, and isn't written; -1 for none
  float temperature;     // 0 is greedy; above 0, tokens are sampled
  uint32_t top_k;        // samples from only this many likeliest tokens; 0 for all
  float top_p;           // then from the fewest that make up this probability; 1 for all
  uint32_t seed;         // the same seed samples the same text
  uint32_t beams;        // above 1 runs beam search; the temperature must then be 0
  float length_penalty;  // a beam's log probability is divided by its length to this power
  // For each of the rest, zero turns it off.
  uint32_t min_tokens;            // no end token comes before this many new tokens
  float repetition_penalty;       // above 1, lowers the scores of the tokens that have appeared
  uint32_t no_repeat_ngram_size;  // no run of this many tokens appears twice
  float min_p;                    // samples from tokens at least this times as likely as the best
  uint32_t early_stopping;        // one of GLOWBRIDGE_EARLY_STOPPING_*
  uint32_t refill_beams;          // whether the next candidate replaces a sequence that ends
  const int32_t *banned_tokens;   // `banned_count` ids that are never generated
  size_t banned_count;
} glowbridge_decoding;

// The roles of a chat's messages.
#define GLOWBRIDGE_SYSTEM 0
#define GLOWBRIDGE_USER 1
#define GLOWBRIDGE_ASSISTANT 2

typedef struct glowbridge_message {
  uint32_t role;
  const char *content;  // `size` bytes of UTF-8
  size_t size;
} glowbridge_message;

// A token that may come next.
typedef struct glowbridge_prediction {
  int32_t token;
  float probability;
} glowbridge_prediction;

// Receives the generated text, one whole UTF-8 character of `size` bytes per call. Return 0 to
// continue. Any other value ends the generation, which then returns that value.
typedef int (*glowbridge_writer)(void *user, const char *character, size_t size);

#endif  // GLOWBRIDGE_TEXT_INTERFACE_H
