"""Pydantic models as applications write them, each with instances that it should be possible to generate."""

import datetime
import enum
import ipaddress
import uuid
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, StringConstraints


class Priority(enum.Enum):
    LOW = "low"
    LOWER = "lower"
    HIGH = 'très "haut"'


class Address(BaseModel):
    street: str = Field(description="With the number.", min_length=3, max_length=40)
    zip_code: str = Field(pattern=r"^\d{5}(-\d{4})?$")
    floor: int | None = Field(default=None, ge=-2, lt=120)


class Person(BaseModel):
    name: str
    age: int = Field(ge=0, le=130)
    height: float = Field(gt=0, le=2.5)
    active: bool = True
    priority: Priority = Priority.LOW
    addresses: list[Address] = Field(min_length=1, max_length=3)
    tags: list[str] = []


class Tree(BaseModel):
    model_config = ConfigDict(extra="forbid")
    value: int
    children: list["Tree"] = Field(default=[], max_length=2)


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(default=9, ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: str = Field(default="Rex", max_length=6)


class Shelter(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(max_length=4)


class Sum(BaseModel):
    left: "Sum | Product | int"
    plus: int


class Product(BaseModel):
    left: "Sum | Product | float"
    times: bool


class Record(BaseModel):
    id: uuid.UUID
    day: datetime.date
    at: datetime.datetime
    host: ipaddress.IPv4Address
    link: HttpUrl
    price: Decimal


class Mixed(BaseModel):
    model_config = ConfigDict(extra="allow")
    point: tuple[int, float, Literal["m", "km", 3, None]]
    scores: dict[str, int] = Field(max_length=2)
    by_priority: dict[Priority, bool] = {}
    codes: dict[Annotated[str, StringConstraints(pattern=r"^[A-Z]{2}$")], int] = {}
    even: int = Field(default=0, multiple_of=2, gt=-7, lt=40)
    anything: Any = None


HOME = Address(street="12 Rue de l'Été", zip_code="75001")
WORK = Address(street='1 "Main" St\\\n😀', zip_code="10001-1234", floor=-2)
STORY = "She wrote the first published program, for a machine that was never built, and saw further than its maker."

INSTANCES: list[BaseModel] = [
    Person(name="Ada Lovelace", age=36, height=1.65, addresses=[HOME], tags=[STORY, "mathematics", "poetry"]),
    Person(name="名前\t", age=0, height=1e-05, active=False, priority=Priority.HIGH, addresses=[HOME, WORK, HOME]),
    Tree(value=-1, children=[Tree(value=2**62, children=[Tree(value=0)]), Tree(value=7)]),
    Shelter(pets=[Cat(kind="cat", lives=3), Dog(kind="dog", name="Milú😀!"), Cat(kind="cat")]),
    Sum(left=Product(left=Sum(left=Sum(left=1, plus=2), plus=3), times=True), plus=4),
    Sum(left=Product(left=-2.5e30, times=False), plus=0),
    Record.model_validate(
        {
            "id": "123e4567-e89b-12d3-a456-426614174000",
            "day": "2024-02-29",
            "at": "2031-12-31T23:59:59.25+05:30",
            "host": "192.0.2.255",
            "link": "https://docs.example.com:8443/a/b%20c?q=1&r=/#top",
            "price": "-0012.50",
        }
    ),
    Mixed.model_validate(
        {
            "point": (1, -0.5, None),
            "scores": {"a": 1, "é\n": 2},
            "by_priority": {"lower": True},
            "codes": {"FR": 33},
            "even": -6,
            "anything": {"a": [1, {"b": None}], "": "x"},
            "points": [],
        }
    ),
]
MODELS = list(dict.fromkeys(type(instance) for instance in INSTANCES))
