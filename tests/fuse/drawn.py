"""Draws the text of a function from what `fuse` supports.

A comparison must not depend on rounding. Inputs are multiples of a power of two, so that their sums, and their products
of two, are exact in any order. Only such values reach a jump (a comparison, `round`, `argmax`), where they often tie.
A kink (`relu`, `amax`) may take any value, and if one is not exact the function is marked `rounds_before_a_kink`.
"""

import math
import random
from dataclasses import dataclass, replace

NAMES = ("A", "B", "C", "T")
INEXACT = math.inf
MOST_DIMS = 4

# Each is smooth on every real number, and grows no faster than its argument.
SMOOTH = [
    *("{}.tanh()", "torch.sigmoid({})", "torch.sin({})", "{}.cos()", "torch.erf({})", "F.softplus({})", "F.silu({})"),
    *("F.gelu({})", "F.gelu({}, approximate='tanh')", "F.logsigmoid({})", "F.mish({})", "torch.exp(-{}.square())"),
    *("torch.log(1 + {} ** 2)", "{}.square().log1p()", "({}.square() + 1).sqrt()", "torch.rsqrt({}.square() + 0.5)"),
    *("{}.tanh().expm1()", "(2 + {}.sin()).reciprocal()", "(1.5 + {}.cos()) ** scale", "2 ** {}.tanh()", "{} / 3"),
    *("scale * {}", "torch.atan({})", "F.elu({})"),
]
LINEAR = ["-{}", "{} + 1", "2 - {}", "{} * 2", "{}.clone()", "({0} if flag else -{0})", "({0} + {0}.detach())"]
KINKS = ["{}.abs()", "F.relu({})", "{}.clamp(min=0.5)", "torch.clamp({}, -1, 1)", "F.leaky_relu({}, 0.5)"]
JUMPS = ["{}.round()", "torch.floor({})", "{}.ceil()", "{}.sign()", "({0} + ({0}.round() - {0}).detach())"]
SMOOTH_PAIRS = ["{} / (1 + {}.square())", "torch.lerp({}, {}, 0.3)", "torch.logaddexp({}, {})", "{} * {}.sigmoid()"]


@dataclass(frozen=True)
class Value:
    text: str
    shape: tuple[str, ...]
    degree: float  # of the polynomial in the inputs that it is; up to 2 it is exact
    dtype: str = ""  # or "bool" or "int64"

    def __str__(self):
        return self.text

    @property
    def is_exact(self):
        return self.degree <= 2

    def declared(self):
        return f"{self.dtype}[{', '.join(self.shape)}]"


class Drawn:
    """`signature` and `source` define a function `drawn`, of `inputs`."""

    def __init__(self, seed, statements=9):
        self.rng = random.Random(seed)
        self.inputs, self.lines, self.used = [], [], set()
        self.count, self.depth = 0, 1
        self.every_value, self.scanned = [], []
        self.rounds_before_a_kink = self.leaves_elements_unread = False
        self.names = self.rng.sample(NAMES, self.rng.choice([2, 3, 3, 4]))
        self.values = [self.new_input(self.names[:2]), self.new_input(self.names[-self.rng.randint(2, 3) :])]
        for name in self.names:
            holder = next(each for each in self.inputs if name in each.shape)
            self.emit(f"{name} = {holder}.shape[{holder.shape.index(name)}]")
        scan_at = self.rng.randrange(2 * statements - 2)
        for index in range(statements):
            self.scan() if index == scan_at else self.statement()
        results = [each for each in self.values if each not in self.inputs]
        outputs = [each for each in results if each.text not in self.used][-5:]
        outputs = list(dict.fromkeys([*outputs, self.rng.choice(results)]))
        self.emit(f"return {', '.join(map(str, outputs))}")
        slots = ", ".join(f"{each}: {each.declared()}" for each in self.inputs)
        self.signature = f"{slots} -> {', '.join(each.declared() for each in outputs)}"
        head = f"def drawn({', '.join(map(str, self.inputs))}, *, scale: float = 0.75, flag: bool = False):"
        self.source = "\n".join([head, *self.lines, ""])
        self.casts_to_integers = ".long()" in self.source  # which is undefined for an infinity

    def __str__(self):
        return f'@fusedops.fuse("{self.signature}")\n{self.source}'

    def emit(self, line):
        self.lines.append("    " * self.depth + line)

    def new_name(self):
        self.count += 1
        return f"v{self.count}"

    def new_input(self, shape, dtype=""):
        self.inputs.append(Value(f"x{len(self.inputs)}", tuple(shape), 1, dtype))
        self.every_value.append(self.inputs[-1])
        return self.inputs[-1]

    def assign(self, text, shape, degree, dtype=""):
        self.values.append(Value(self.new_name(), tuple(shape), degree, dtype))
        self.every_value.append(self.values[-1])
        self.emit(f"{self.values[-1]} = {text}")
        return self.values[-1]

    def pick(self, condition=lambda value: True):
        """A real value, usually a recent one. It is a new input if none suits."""
        found = [each for each in self.values if not each.dtype and condition(each)]
        if not found:
            return self.new_input(self.rng.sample(self.names, 2))
        value = self.rng.choices(found, [2.0**index for index in range(len(found))])[0]
        self.used.add(value.text)
        return value

    def partner(self, a, condition=lambda value: True):
        if self.rng.random() < 0.35 and len(self.inputs) < 7:
            return self.new_input([size for size in a.shape if self.rng.random() < 0.7])
        return self.pick(lambda each: condition(each) and (each != a or self.rng.random() < 0.2))

    def aligned(self, a, b):
        """Both, indexed so that they broadcast, and the shape that results. Equal sizes are not always one loop."""
        shape, places = list(a.shape), []
        for size in b.shape:
            free = [index for index in range(len(a.shape)) if a.shape[index] == size and index not in places]
            if free and (len(shape) >= 3 or self.rng.random() < 0.9):
                places.append(self.rng.choice(free))
            elif len(shape) < MOST_DIMS:
                places.append(len(shape))
                shape.append(size)
            else:
                return self.aligned(a, self.new_input(a.shape[-1:]))
        a_text = f"{a}[...{', None' * (len(shape) - len(a.shape))}]" if len(shape) > len(a.shape) else a.text
        order = sorted(range(len(places)), key=places.__getitem__)
        b_text = b.text if order == sorted(order) else f"{b}.permute{tuple(order)}"
        index = [":" if place in places else "None" for place in range(min(places, default=len(shape)), len(shape))]
        b_text += f"[{', '.join(index)}]" * ("None" in index)
        return replace(a, text=a_text), replace(b, text=b_text), shape

    def kink(self, *values):
        self.rounds_before_a_kink |= not all(each.is_exact for each in values)

    def statement(self):
        kinds = {self.unary: 3, self.binary: 5, self.select: 2, self.reduce: 4, self.normalize: 2, self.product: 4}
        kinds |= {self.split: 1, self.join: 1, self.rearrange: 1, self.integers: 1}
        self.rng.choices(list(kinds), list(kinds.values()))[0]()

    def unary(self):
        table = self.rng.choice([SMOOTH, SMOOTH, SMOOTH, LINEAR, KINKS, JUMPS])
        a = self.pick(lambda each: each.is_exact or table is not JUMPS)
        if table is KINKS:
            self.kink(a)
        self.assign(self.rng.choice(table).format(a), a.shape, INEXACT if table is SMOOTH else a.degree)

    def binary(self):
        a = self.pick()
        a, b, shape = self.aligned(a, self.partner(a))
        kind = self.rng.choice(["+", "-", "*", "*", "maximum", "minimum", "smooth", "smooth"])
        if kind == "smooth":
            self.assign(self.rng.choice(SMOOTH_PAIRS).format(a, b), shape, INEXACT)
        elif kind in ("maximum", "minimum"):
            self.kink(a, b)
            self.assign(f"torch.{kind}({a}, {b})", shape, max(a.degree, b.degree))
        else:
            self.assign(f"{a} {kind} {b}", shape, a.degree + b.degree if kind == "*" else max(a.degree, b.degree))

    def select(self):
        a = self.pick()
        source = self.rng.choice(["comparison", "comparison", "mask", "positions"])
        if source == "positions" and len(a.shape) > 1:
            rows, columns = (f"torch.arange({size}, device=x0.device)" for size in a.shape[-2:])
            condition, shape = f"({rows}[:, None] < {columns})", a.shape
        elif source == "mask" and len(self.inputs) < 7:
            condition, shape = self.new_input(a.shape[-2:], "bool"), a.shape
        else:
            a, b, shape = self.aligned(a, self.partner(a, lambda each: each.is_exact))
            other = a if a.is_exact else 0.5
            condition = f"({b} {self.rng.choice(['<', '<=', '>', '>=', '==', '!='])} {other})"
        forms = ["torch.where({0}, {1}, 1 - {1})", "torch.where({0}, 0.5, {1})", "{1} * {0}", "{1} + {0}.to(x0.dtype)"]
        forms += ["{1}.masked_fill(~{0}, -2.0)"] * (tuple(shape) == a.shape and source != "comparison")
        self.assign(self.rng.choice(forms).format(condition, a), shape, a.degree)

    def dim_of(self, a):
        dim = self.rng.randrange(len(a.shape))
        return dim, dim - len(a.shape) * self.rng.randrange(2)

    def reduce(self):
        a = self.pick(lambda each: each.shape)
        dim, written = self.dim_of(a)
        kind = self.rng.choice(["sum", "sum", "sum", "mean", "var", "amax", "amin", "logsumexp", "max"])
        dims = {dim}
        if kind != "max" and len(a.shape) > 1 and self.rng.random() < 0.25:
            dims = set(self.rng.sample(range(len(a.shape)), self.rng.randint(2, len(a.shape))))
            written = tuple(dims)
        if kind in ("amax", "amin", "max"):
            self.kink(a)
        shape = [size for index, size in enumerate(a.shape) if index not in dims]
        degree = INEXACT if kind in ("mean", "var", "logsumexp") else max(a.degree, 2 if kind == "sum" else 0)
        keep = self.rng.random() < 0.3
        options = ", correction=0" * (kind == "var") + ", keepdim=True" * keep
        text = f"{a}.{kind}({written}{options}){'.values' * (kind == 'max')}"
        self.assign(*((f"{a} - {text}", a.shape) if keep else (text, shape)), degree)

    def normalize(self):
        a = self.pick(lambda each: each.shape)
        name = self.rng.choice(["softmax", "log_softmax", "softmax", "log_softmax", "cumsum"][: 6 - self.depth])
        self.assign(f"{a}.{name}({self.dim_of(a)[1]})", a.shape, INEXACT)

    def product(self):
        a = self.pick(lambda each: each.shape)
        inner, kind = a.shape[-1], self.rng.choice(["@", "@", "linear", "einsum", "einsum"])
        outer = self.rng.choice([*self.names, inner, "3", f"2*{self.names[0]}"])
        if kind == "einsum":
            b = self.partner(a)
            letters = dict(zip("abcd", a.shape, strict=False))
            left, right = "".join(letters), ""
            for size, fresh in zip(b.shape, "efgh", strict=False):
                shared = [letter for letter in left if letters[letter] == size and letter not in right]
                right += self.rng.choice(shared) if shared else fresh
                letters[right[-1]] = size
            kept = [each for each in letters if self.rng.random() < (0.4 if each in left and each in right else 0.9)]
            kept = self.rng.sample(kept, min(len(kept), 3))
            text, shape = f"torch.einsum('{left},{right}->{''.join(kept)}', {a}, {b})", map(letters.get, kept)
        elif kind == "linear":
            b = self.new_input([outer, inner])
            bias = f", {self.new_input([outer])}" if self.rng.random() < 0.5 else ""
            text, shape = f"F.linear({a}, {b}{bias})", [*a.shape[:-1], outer]
        else:
            found = [each for each in self.values if len(each.shape) in (1, 2) and each.shape[0] == inner]
            b = self.pick(found.__contains__) if any(not each.dtype for each in found) else None
            b = b if b and self.rng.random() < 0.6 else self.new_input([inner, outer])
            text, shape = f"{a} @ {b}", [*a.shape[:-1], *b.shape[1:]]
        self.assign(text, shape, a.degree + b.degree)

    def split(self):
        found = [each for each in self.values if not each.dtype and any(size[0].isdigit() for size in each.shape)]
        a = self.pick(found.__contains__) if found else self.new_input([self.names[1], f"2*{self.names[0]}"])
        dim = next(index for index, size in enumerate(a.shape) if size[0].isdigit())
        count, _, rest = a.shape[dim].partition("*")
        shape = (*a.shape[:dim], *[rest] * bool(rest), *a.shape[dim + 1 :])
        parts = [Value(self.new_name(), shape, a.degree) for _ in range(int(count))]
        self.emit(f"{', '.join(map(str, parts))} = {a}.{f'chunk({count}, ' if rest else 'unbind('}{dim})")
        self.values += parts
        self.leaves_elements_unread = True  # if a part has no used output

    def join(self):
        a = self.pick(lambda each: 0 < len(each.shape) < MOST_DIMS)
        b = self.pick(lambda each: each.shape == a.shape) if a in self.values else a
        dim, written = self.dim_of(a)
        if a.shape[dim] in NAMES and self.rng.random() < 0.7:
            text = f"torch.cat([{a}, -{b}], {written})"
            shape = [*a.shape[:dim], f"2*{a.shape[dim]}", *a.shape[dim + 1 :]]
        else:
            text, shape = f"torch.stack([{a}, {b} + 1, -{a}], {dim})", [*a.shape[:dim], "3", *a.shape[dim:]]
        self.assign(text, shape, max(a.degree, b.degree))

    def rearrange(self):
        a = self.pick(lambda each: len(each.shape) > 1)
        dim, written = self.dim_of(a)
        kind, before = self.rng.choice(["transpose", "transpose", "index", "shift"]), ":, " * dim
        if kind == "transpose":
            shape = list(a.shape)
            shape[dim], shape[0] = shape[0], shape[dim]
            self.assign(f"{a}.transpose(0, {written})", shape, a.degree)
        elif kind == "index":
            self.leaves_elements_unread = True
            self.assign(f"{a}[{before}{self.rng.choice([0, -1])}]", a.shape[:dim] + a.shape[dim + 1 :], a.degree)
        else:
            self.assign(f"torch.cat([{a}[{before}1:], 2 * {a}[{before}:1]], {dim})", a.shape, a.degree)

    def integers(self):
        a = self.pick(lambda each: each.is_exact and each.shape)
        dim, written = self.dim_of(a)
        shape = a.shape[:dim] + a.shape[dim + 1 :]
        forms = ["{}.argmax({})", "{}.argmin({})", "({} > 0).sum({})", "{}.long().amax({})", "({}.long() % 3).sum({})"]
        count = self.assign(self.rng.choice(forms).format(a, written), shape, 2, "int64")
        if self.rng.random() < 0.5:
            self.assign(f"{count} * 3000000019 + {self.new_input(shape[-1:], 'int64')}", shape, 2, "int64")
        else:
            self.assign(f"{a} + ({count}.unsqueeze({dim}) > 1)", a.shape, a.degree)

    def fitted(self, a, shape):
        """The text of `a`, averaged over the dimensions that `shape` has no place for, to broadcast with it."""
        left, extra = list(shape), []
        for dim, size in enumerate(a.shape):
            left.remove(size) if size in left else extra.append(dim)
        if extra:
            kept = tuple(size for dim, size in enumerate(a.shape) if dim not in extra)
            a = Value(f"{a}.mean({tuple(extra)})", kept, INEXACT)
        while (fit := self.aligned(Value("", shape, 0), a))[2] != list(shape):
            pass
        return fit[1].text

    def scan(self):
        rng = self.rng
        first = self.pick(lambda each: len(each.shape) > 1)
        self.leaves_elements_unread |= first not in self.inputs  # its last slice may feed only an unused carry
        dim = self.dim_of(first)[0]
        self.scanned += [name for name in NAMES if name in first.shape[dim]]
        second = [*first.shape[: dim + 1], *rng.sample(self.names, rng.randrange(2))][:MOST_DIMS]
        xs = [first, self.new_input(second)][: rng.randint(1, 2)]
        slices = [Value(self.new_name(), each.shape[:dim] + each.shape[dim + 1 :], each.degree) for each in xs]
        shapes = [slices[0].shape, rng.choice([slices[0].shape, (*slices[0].shape[:2], rng.choice(self.names))])]
        states = [Value(self.new_name(), shape, INEXACT) for shape in rng.sample(shapes, rng.randint(1, 2))]
        starts = [
            self.new_input(each.shape) if rng.random() < 0.5 else f"x0.new_zeros({', '.join(each.shape)})"
            for each in states
        ]

        def packed(values):
            return f"({', '.join(map(str, values))})" if len(values) > 1 else str(values[0]) if values else "None"

        outside, step = self.values, self.new_name()
        self.emit(f"def {step}(carry, given):")
        self.depth += 1
        self.emit(f"{packed(states)}, {packed(slices)} = carry, given")
        self.values = [rng.choice(outside), *slices, *states]
        for _ in range(rng.randint(2, 4)):
            self.statement()
        # A contraction, so that rounding errors die out.
        updates = [f"0.5 * {each} + 0.25 * torch.tanh({self.fitted(self.pick(), each.shape)} / 4)" for each in states]
        new_states = [self.assign(text, each.shape, INEXACT) for text, each in zip(updates, states, strict=True)]
        ys = [each for each in self.values if dim <= len(each.shape) < MOST_DIMS]
        ys = rng.sample(ys, min(len(ys), rng.randrange(3)))
        self.emit(f"return {packed(new_states)}, {packed(ys)}")
        self.depth -= 1

        finals = [replace(each, text=self.new_name()) for each in states]
        stacked = [
            replace(each, text=self.new_name(), shape=(*each.shape[:dim], first.shape[dim], *each.shape[dim:]))
            for each in ys
        ]
        call = f"fusedops.scan({step}, {packed(starts)}, {packed(xs)}, dim={dim}, reverse={rng.random() < 0.3})"
        self.emit(f"{packed(finals)}, {packed(stacked) if ys else '_'} = {call}")
        self.values = [*outside, *finals, *stacked]
