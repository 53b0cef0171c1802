"""Keeps text that spells a marker, such as `<|im_start|>`, from being tokenised as that marker.

A chat template returns one string, in which its own markers and a user's spellings of them look alike. So each
spelling is escaped before the template sees it, and `Markers.encode` reads the escaped ones as ordinary text.
"""

import re
import secrets
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerBase

from eagle.target.messages import Message


def placeholder() -> str:
    """A string that no text holds and nobody can guess. Digits pass unchanged through trim, upper and tojson."""
    return str(10**23 + secrets.randbelow(9 * 10**23))


_ESCAPE = placeholder()  # stands on both sides of a spelling's first character
_ALIAS = placeholder()  # starts the name that a marker has in `_AliasTokenizer`


def unescape(text: str) -> str:
    return text.replace(_ESCAPE, "")


class Markers:
    """A tokenizer's special tokens, and those of its other added tokens that are among `turn_markers`."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, turn_markers: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._backend: Tokenizer | None = getattr(tokenizer, "backend_tokenizer", None)
        tokens = {
            token_id: token
            for token_id, token in tokenizer.added_tokens_decoder.items()
            if (token.special or token.content in turn_markers) and token.content.strip()
        }
        self._ids = {token.content: token_id for token_id, token in tokens.items()}
        self._id_set = set(tokens)
        self._lengths = sorted({len(spelling) for spelling in self._ids}, reverse=True)
        self._beginnings = {spelling[:end] for spelling in self._ids for end in range(1, len(spelling))}
        initials = {re.escape(spelling[0]) for spelling in self._ids}
        self._initial = re.compile("|".join(initials) or "(?!)")
        # A marker that is matched after normalisation has other spellings too, such as one with full-width brackets.
        normalises = self._backend is not None and self._backend.normalizer is not None
        self._has_other_spellings = normalises and any(token.normalized for token in tokens.values())

    def is_marker(self, token_id: int) -> bool:
        return token_id in self._id_set

    def escape_message(self, message: Message) -> Message:
        """Escape all of a message but an assistant's own words, whose markers the target itself wrote."""
        escaped = dict(message)
        for key in message.keys() - {"role", "content", "reasoning_content"}:
            escaped[key] = self.escape(message[key])
        if message["role"] != "assistant":
            for key in message.keys() & {"content", "reasoning_content"}:
                escaped[key] = self._escape_text(message[key] or "", open_ended=True)
        return escaped

    def escape(self, value: Any) -> Any:
        """Escape every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return value

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Token ids, in which an escaped spelling is ordinary text and any other is its marker."""
        if _ESCAPE not in text and not self._has_other_spellings:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        if self._backend is None:
            return self._encode_by_pieces(text, add_special_tokens)
        pieces = [_alias(piece) if isinstance(piece, int) else piece for piece in self._split(text)]
        return self._alias_tokenizer.encode("".join(pieces), add_special_tokens)

    def _escape_text(self, text: str, open_ended: bool = False) -> str:
        """With `open_ended`, also a spelling that the text only begins, since the next message could finish it."""
        end = len(text.rstrip())

        def escaped(match: re.Match[str]) -> str:
            start = match.start()
            begins = open_ended and end - start < self._lengths[0] and text[start:end] in self._beginnings
            if begins or self._spelling_at(text, start):
                return _ESCAPE + match.group() + _ESCAPE
            return match.group()

        return self._initial.sub(escaped, text)

    def _spelling_at(self, text: str, start: int) -> str | None:
        """The longest marker that is spelled from `start` on."""
        if text[start : start + 2] not in self._beginnings and self._lengths[-1] > 2:
            return None  # most "<" and "[" end here
        for length in self._lengths:
            if text[start : start + length] in self._ids:
                return text[start : start + length]
        return None

    def _split(self, text: str) -> Iterator[str | int]:
        """Unescaped text and the ids of the markers between, in turn."""
        done = 0
        for match in self._initial.finditer(text):
            start = match.start()
            if start < done:
                continue
            spelling = self._spelling_at(text, start)
            # Escaping breaks up a longer spelling, but can only surround one of a single character.
            if spelling and not (len(spelling) == 1 and text.endswith(_ESCAPE, 0, start)):
                yield unescape(text[done:start])
                yield self._ids[spelling]
                done = start + len(spelling)
        yield unescape(text[done:])

    def _encode_by_pieces(self, text: str, add_special_tokens: bool) -> list[int]:
        """For tokenizers written in Python, which also tokenise the text between markers piece by piece."""
        ids: list[int] = []
        for piece in self._split(text):
            if isinstance(piece, int):
                ids.append(piece)
            else:
                ids += self._tokenizer.encode(piece, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return self._tokenizer.build_inputs_with_special_tokens(ids) if add_special_tokens else ids

    @cached_property
    def _alias_tokenizer(self) -> "_AliasTokenizer":
        return _AliasTokenizer(self._tokenizer, self._id_set)


def _alias(token_id: int) -> str:
    return f"<{_ALIAS}:{token_id}>"


class _AliasTokenizer:
    """The same tokenizer, but each marker goes by an alias, and its usual spelling means nothing.

    It reads a whole prompt in one pass, so merges, prefix spaces and the whitespace that a marker strips come out
    as in any other prompt. Tokenising the pieces one by one would change all three.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, marker_ids: set[int]) -> None:
        backend = tokenizer.backend_tokenizer
        self._backend = Tokenizer(backend.model)  # shares the vocabulary
        self._backend.normalizer = backend.normalizer
        self._backend.pre_tokenizer = backend.pre_tokenizer
        self._backend.post_processor = backend.post_processor
        renamed = {
            token_id: AddedToken(
                _alias(token_id) if token_id in marker_ids else token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in tokenizer.added_tokens_decoder.items()
        }
        self._backend.add_tokens(list(renamed.values()))
        self._real_ids = {self._backend.token_to_id(token.content): token_id for token_id, token in renamed.items()}
        self._marker_ids = marker_ids - {tokenizer.unk_token_id}

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        model = self._backend.model
        ids: list[int] = []
        for token_id, sequence in zip(encoding.ids, encoding.sequence_ids, strict=True):
            if sequence is None:  # a start or end token from the post-processor, whose ids are the real ones
                ids.append(token_id)
            elif token_id in self._real_ids:
                ids.append(self._real_ids[token_id])
            elif token_id in self._marker_ids:  # a Unigram vocabulary has its markers as ordinary pieces too
                for character in model.id_to_token(token_id):
                    ids += [token.id for token in model.tokenize(character)]
            else:
                ids.append(token_id)
        return ids
