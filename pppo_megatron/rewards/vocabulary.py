"""The symbols, units and English words that the maths reward knows."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _pairs(text: str) -> dict[str, str]:
    """Reads "a b  c d" as {a: b, c: d}."""
    words = text.split()
    return dict(zip(words[::2], words[1::2], strict=True))


_GREEK = _pairs(
    r"""α \alpha  β \beta  γ \gamma  δ \delta  ε \epsilon  ζ \zeta  η \eta  θ \theta  κ \kappa  λ \lambda  μ \mu
    µ \mu  ν \nu  ξ \xi  ρ \rho  σ \sigma  τ \tau  φ \phi  χ \chi  ψ \psi  ω \omega  Γ \Gamma  Δ \Delta
    Θ \Theta  Λ \Lambda  Σ \Sigma  Φ \Phi  Ψ \Psi  Ω \Omega  ℓ \ell  ħ \hbar"""
)
GREEK_LETTERS = frozenset(_GREEK.values())
"""The commands that are variables."""

_SIGNS = _pairs(
    r"""× \times  · \cdot  ⋅ \cdot  ÷ \div  π \pi  ∞ \infty  ± \pm  ∓ \mp  ≤ \le  ≥ \ge  ≠ \ne  ≈ \approx  ∈ \in
    ∪ \cup  ∩ \cap  ∅ \emptyset  √ \sqrt  ∠ \angle  ∀ \forall  ℝ \mathbb{R}  ℤ \mathbb{Z}  ½ \frac{1}{2}
    ¼ \frac{1}{4}  ¾ \frac{3}{4}"""
)
_PUNCTUATION = _pairs("− -  – -  — -  ‐ -  ‑ -  － -  ， ,  、 ,  。 .  ： :  （ (  ） )  ℃ °C") | {"~": " "}
UNICODE_AS_LATEX = _PUNCTUATION | {
    character: f"{command} " for character, command in (_GREEK | _SIGNS).items()
}

# "sec" is missing, as it is more often seconds.
_TYPED_WITHOUT_BACKSLASH = _words(
    "sin cos tan cot csc sinh cosh tanh arcsin arccos arctan arccot ln lg log exp sqrt pi theta alpha beta"
)
SYNONYMS = {name: f"\\{name}" for name in _TYPED_WITHOUT_BACKSLASH} | _pairs(
    r"""\dfrac \frac  \tfrac \frac  \cfrac \frac  \dbinom \binom  \tbinom \binom
    \leq \le  \leqslant \le  <= \le  \geq \ge  \geqslant \ge  >= \ge  \neq \ne  != \ne  \lt <  \gt >  \equiv =
    \simeq \approx  \thickapprox \approx  \sim \approx  \doteq \approx  \approxeq \approx
    \times \cdot  \ast \cdot  * \cdot  \div /  ** ^  \colon :  \% %  percent %
    \mid |  \vert |  \lvert |  \rvert |  \lbrace \{  \rbrace \}  \backslash \setminus  \varnothing \emptyset
    \lor or  \vee or  OR or  或 or  \land and  \wedge and  和 and  且 and
    \cdots \ldots  \dots \ldots  infinity \infty  inf \infty  \AA Å  sech \sech  csch \csch
    \bar \overline  \overrightarrow \vec  \varepsilon \epsilon  \varphi \phi  \vartheta \theta"""
)
"""Tokens, each with the one spelling that the reader knows it by."""

_UNIT_SPELLINGS = """
    mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, mi mile,
    in inch inches, ft foot feet, yd yard, g gram, mg milligram, kg kilogram, lb pound, oz ounce,
    mL ml milliliter millilitre, L l liter litre, gal gallon, s sec second, ms millisecond, min minute,
    h hr hour, day, week, month, year yr, cent, dollar, ° deg degree, rad radian, a.m. a.m am AM,
    p.m. p.m pm PM, N newton, J joule, W watt, V volt, A amp ampere, C coulomb, K kelvin, T tesla, F farad,
    H henry, M, Pa pascal, Hz hertz, \\Omega ohm, mol mole, Å angstrom, eV, keV, MeV, kJ, kW, kN, kPa, kHz, MHz,
    mA, nm, dm, atm, cal calorie, kcal, mph, kph kmph, rpm, ppm, cc, pc, kpc, sr, G gauss, D, S, u
"""
UNITS = {name: names.split()[0] for names in _UNIT_SPELLINGS.split(",") for name in names.split()}
"""Each spelling of a unit, in the singular, with the unit's symbol."""

UNITS_WITHOUT_FONT = _words(
    "mm cm km mi ft yd kg lb lbs oz ml mL sec min hr hrs deg rad mph kph Hz kHz MHz kPa kJ kW kN mol atm sq am pm AM PM"
)
"""Those that are units after a number even in italics. Others, such as `mg` and `m`, are then variables."""
UNITS_WITH_POWERS = _words("mm cm km mi ft yd sec")
"""Those that stay units in italics before an exponent or after π. The `ml^2` of a rod's inertia is none."""

SHORT_WORDS = _words(
    """a.m. p.m. a.m p.m or and no not yes are was has had got the of to in she you for all any per odd men day
    way cup egg pen box car cat dog boy toy ton kid bag hat pie row red"""
)
"""Words too short to be told from a product of variables by their shape."""

TWO_LETTER_WORDS = _words("an as at be by do go he if is it me my on so up us we")
"""Those that are words beside another word, and otherwise products, as in `e^{it}`."""

CHANGES_THE_VALUE = _words(
    """or not no never cannot can't isn't doesn't don't least most plus minus negative except unless
    maybe perhaps squared cubed factorial root twice double
    triple reciprocal power multiple divided dozen hundred thousand million billion trillion half halves third
    fourth quarter fifth sixth seventh eighth ninth tenth hundredth thousandth 万 亿 千 百 不"""
)
"""Words, in the singular, that cannot be dropped from beside a number."""

BOUNDS = _words("than over under above below beyond exceeds between past almost nearly")
"""Words that make a bound of the number right after them."""

EXTREMES = _words("minimum maximum min max")
APPROXIMATELY = _words("about approximately approx around roughly exactly")
NUMBER_WORDS = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
