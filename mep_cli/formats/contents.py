"""What an array is read as. That decides which columns can be meant, and how text is parsed."""

from typing import Literal

Content = Literal["scores", "mask", "labels", "groups"]
