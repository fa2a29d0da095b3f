"""A small LSTM that predicts the next character of a text."""

import string

from torch import Tensor, nn

# A token is an index into this list: the newline, then printable ASCII.
VOCABULARY = sorted("\n " + string.ascii_letters + string.digits + string.punctuation)


class CharLSTM(nn.Module):
    """Maps tokens of shape (batch, length) to logits of shape (batch, length, vocabulary)."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(VOCABULARY), 32)
        self.lstm = nn.LSTM(32, 160, batch_first=True)
        self.head = nn.Linear(160, len(VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden, _ = self.lstm(self.embedding(tokens))
        return self.head(hidden)
