"""Greedy decoding and beam search in NumPy, as the reference for a bundle's C++."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from glowbridge.bundle.generation import AS_CONFIGURED, Rules, Settings

Ids = tuple[int, ...]
Scores = NDArray[np.float32]
_TIE = 1e-4  # Rounding may rank two beams that are this close either way.


def log_softmax(logits: Scores) -> Scores:
    return np.asarray(logits - np.logaddexp.reduce(logits.astype(np.float64)), np.float32)


@dataclass(frozen=True)
class ReferenceDecoder:
    """Continues `prompt` for up to `settings.max_tokens`. Results have no end token."""

    logits_after: Callable[[Ids], Scores]
    prompt: Ids
    settings: Settings
    rules: Rules
    stops: Sequence[int]

    def greedy(self) -> Ids:
        new: Ids = ()
        while len(new) < self.settings.max_tokens:
            scores = self._processed(self.logits_after(self.prompt + new), new)
            if (token := int(scores.argmax())) in self.stops or scores[token] == -np.inf:
                break
            new += (token,)
        return new

    def beam_search(self) -> Ids | None:
        """The best sequence, or None if a near tie makes that uncertain."""
        settings, beams = self.settings, self.settings.beams
        open_: list[tuple[float, Ids]] = [(0, ())]
        closed: list[tuple[float, Ids]] = []
        for length in range(1, settings.max_tokens + 1):
            ranked = sorted((x for beam in open_ for x in self._extensions(*beam)), reverse=True)
            going_on = [x for x in ranked if x[1][-1] not in self.stops]
            if length == settings.max_tokens:
                going_on = []
            factor = length**settings.length_penalty
            closed += [(s / factor, new) for s, new in ranked[:beams] if (s, new) not in going_on]
            closed = sorted(closed, reverse=True)[:beams]
            if _has_tie(ranked, beams) or _has_tie(going_on, beams) or _has_tie(closed, 1):
                return None
            open_ = [x for x in going_on[:beams] if settings.refill_beams or x in ranked[:beams]]
            if not open_ or (
                len(closed) == beams
                and settings.early_stopping != "never"
                and (settings.early_stopping or open_[0][0] / factor <= closed[-1][0])
            ):
                break
        return tuple(token for token in closed[0][1] if token not in self.stops) if closed else ()

    def _extensions(self, score: float, new: Ids) -> list[tuple[float, Ids]]:
        """As many of a beam's likeliest extensions as can matter."""
        scores = self._processed(log_softmax(self.logits_after(self.prompt + new)), new)
        scores = log_softmax(scores) if self.rules.renormalizes else scores
        best = np.argsort(-scores)[: self.settings.beams + len(self.stops) + 1].tolist()
        return [(score + float(scores[t]), (*new, t)) for t in best if scores[t] > -np.inf]

    def _processed(self, scores: Scores, new: Ids) -> Scores:
        rules, settings, ids, scores = self.rules, self.settings, self.prompt + new, scores.copy()

        def follows(words: Ids) -> bool:
            return (*ids, words[-1])[-len(words) :] == words

        for words, bias in rules.biased_sequences:
            scores[words[-1]] += bias if follows(words) else 0
        seen, penalty = list(ids), np.float32(settings.repetition_penalty)
        scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        size = settings.no_repeat_ngram_size
        ngrams = [ids[at : at + size] for at in range(len(ids) - size + 1)] if size else []
        scores[[w[-1] for w in (*ngrams, *rules.banned_sequences) if follows(w)]] = -np.inf
        is_configured = settings.min_tokens == AS_CONFIGURED
        if len(ids) < rules.min_length if is_configured else len(new) < settings.min_tokens:
            scores[list(self.stops)] = -np.inf
        for forced, applies in (
            (rules.forced_first, len(ids) == 1),
            (rules.forced_last, len(new) + 1 == settings.max_tokens),
        ):
            if forced and applies:
                scores[:], scores[list(forced)] = -np.inf, 0
        is_first = len(new) == (len(self.prompt) == 1 and bool(rules.forced_first))
        scores[[*rules.suppressed, *(rules.suppressed_first if is_first else ())]] = -np.inf
        return scores


def _has_tie(ranked: Sequence[tuple[float, Ids]], kept: int) -> bool:
    return len(ranked) > kept and ranked[kept - 1][0] - ranked[kept][0] < _TIE
