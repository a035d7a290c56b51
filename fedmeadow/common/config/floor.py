"""The fewest groups, such as patients, whose features may stand behind a class's statistics."""

from typing import Literal

FLOOR = 5

# Whether class statistics travel as a secure sum. With "auto" they do wherever real sites can.
Secure = bool | Literal["auto"]
