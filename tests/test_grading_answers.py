"""What counts as right. All labels here and in data/grading_* are model-labelled."""
# ruff: noqa: E501

import json
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pppo_megatron.data.problem import Problem
from pppo_megatron.rewards.choice import chosen_letter
from pppo_megatron.rewards.extraction import MAX_ANSWER, stated_answer
from pppo_megatron.rewards.notation import plain_verdict
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rewards.verdict import UNFINISHED

pytest.importorskip("math_verify")

# gold :: boxed answers that are right :: boxed answers that are wrong
VALUES = r"""
047 :: 47 ;; 0047 ;; 47.0 ;; +47 ;; 47. ;; \mathbf{047} ;; \text{47} ;; n = 047 :: 470 ;; 4.7 ;; -47 ;; 4 7
000 :: 0 ;; -0 ;; 0.0 :: 1 ;; 0.0000001 ;; \emptyset
27.0 :: \frac{54}{2} ;; 3^3 ;; 27.00 ;; 20 + 7 = 27 :: 27.01 ;; 27! ;; 27x ;; 27t ;; 27 i ;; \sqrt{27}
-17 :: −17 ;; - 17 ;; (-17) ;; \boxed{-17} :: 17 ;; \pm 17 ;; |-17|
45360 :: 45,\!360 ;; 45 360 ;; 45\ 360 ;; \$45,360.00 ;; N = 45,360 :: 45.360 ;; 45, 36 ;; 45 ;; 45,361
11,\! 111,\! 100 :: 11111100 ;; 11,111,100 ;; 11{,}111{,}100 :: 111100 ;; 11
58,500 :: 58500 ;; 5.85 \times 10^4 ;; 5.85e4 ;; 58,500 \text{ dollars} :: 500 ;; 58.5
\frac{1}{1000} :: \frac{1}{1,000} ;; 10^{-3} ;; .001 ;; 1e-3 :: \frac{1}{100}
\frac{5}{12} :: 5/12 ;; \tfrac{10}{24} ;; 0.41\overline{6} ;; 0.416667 ;; {5 \over 12} :: 0.42 ;; 0.416666 ;; 5
-\frac{3}{4} :: \frac{-3}{4} ;; \frac{3}{-4} ;; -0.75 ;; -.75 ;; -3/4 ;; -\frac34 :: \frac34 ;; -0.7500001
2\frac{1}{4} :: 2.25 ;; 2 1/4 ;; 2 \dfrac14 ;; 9/4 :: \frac{1}{2} ;; 21/4 ;; 2
-1\frac{1}{2} :: -1.5 ;; -\frac32 :: -0.5
0.5 :: \frac12 ;; 1/2 ;; 50\% ;; \sin 30^\circ ;; 2^{-1} :: 5 ;; 50 ;; 0.5000001
5\sqrt{3} :: \sqrt{75} ;; 5√3 ;; \frac{15}{\sqrt3} ;; 5 \cdot 3^{0.5} ;; 5\sqrt3 \approx 8.66 :: 8.66 ;; 3\sqrt5
\frac{\sqrt{2}}{2} :: \frac{1}{\sqrt2} ;; sqrt(2)/2 ;; \sqrt{0.5} ;; \cos\frac{\pi}{4} :: \sqrt2 ;; 0.7
1+\sqrt{2} :: \sqrt{3+2\sqrt2} ;; \frac{1}{\sqrt2-1} :: 1-\sqrt2 ;; 1\pm\sqrt2
\sqrt[3]{2} :: 2^{1/3} :: \sqrt{2} ;; 3\sqrt2
7\pi :: 7π ;; \pi \cdot 7 ;; 7 pi ;; 7\pi \text{ cm}^2 ;; 7\pi\,\text{square units} :: 22 ;; 21.99 ;; \pi
4 - 9i :: 4-9\mathrm{i} ;; -i(9+4i) ;; z = 4 - 9i :: 4+9i ;; -9i ;; 9-4i
x^2+2x+1 :: (x+1)^2 ;; 1+2x+x^2 ;; f(x) = x^2+2x+1 ;; x²+2x+1 :: (x-1)^2 ;; y^2+2y+1 ;; 1
(a+5)(b+2) :: ab+2a+5b+10 ;; (b+2)(a+5) :: (a+2)(b+5)
2t :: t \cdot 2 ;; 2 t ;; t+t :: 2 ;; 2s
2m :: 2 m ;; m+m :: 2
x^2+x :: x(x+1) ;; x \left( 1 + x \right) :: x(x-1)
\frac{n(n+1)}{2} :: \frac{n^2+n}{2} ;; \binom{n+1}{2} :: \frac{n(n-1)}{2}
|x| :: \sqrt{x^2} :: x
abc :: cba ;; a \cdot b \cdot c :: ab
\cot x :: \frac{\cos x}{\sin x} ;; \cot(x) :: \tan x
3\ln 2 :: \ln 8 :: 3 ;; \ln 6
x=6 :: x = 6 ;; 6.0 ;; x = \frac{12}{2} :: x = 7 ;; y = 6 ;; x > 6 ;; x \ne 6
6 :: x=6 ;; 3! ;; \binom42 ;; \textbf{(C) } 6 ;; \text{Answer: } 6 :: x \ge 6 ;; x = 8, 6 ;; x=8 \text{ or } x=6
6 :: \log_2 64 :: 6 \text{ or more} ;; \text{not } 6 ;; 6 \text{ million} ;; 6 \text{ or } 8 ;; (6, 6) ;; 6 xy
y = 2x + 5 :: y = 5 + 2x ;; 2x - y + 5 = 0 ;; 2x+5 ;; y - 5 = 2x :: y = 2x - 5 ;; 5 ;; y > 2x+5
5x - 7y + 4 = 0 :: -5x+7y-4=0 ;; 5x-7y=-4 :: 0 ;; 5x-7y-4=0
(2,9] :: (2, 9] ;; 2 < x \le 9 ;; x \in (2,9] ;; \bigl(2,9\bigr] :: (2,9) ;; [2,9) ;; 2 \le x \le 9 ;; 9
x \in [-2,7] :: [-2, 7] ;; -2 \le x \le 7 :: (-2,7) ;; [-2,8]
(-\infty, 2) \cup (3, \infty) :: (3,+\infty)\cup(-\infty,2) ;; (-∞,2)∪(3,∞) :: (3,\infty) ;; (-\infty,2]\cup(3,\infty)
(5,\infty) :: x > 5 :: x \ge 5 ;; [5,\infty) ;; 5
[0,100] :: [0, 100] ;; \left[0,10^2\right] :: 100 ;; (0,100)
(1,-4,6) :: (1, -4, 6) ;; (x,y,z) = (1,-4,6) ;; (1.0,-4,\frac{12}{2}) :: (1,-4) ;; (-4,1,6) ;; 6
(2,4) :: \left(2,\ 4\right) ;; (2, 2^2) :: (4,2) ;; 4, 2 ;; \{4, 2\} ;; [2,4] ;; 24
(8,-2) :: (8.0, -2) ;; x = 8, y = -2 :: (-2,8) ;; -2, 8 ;; x = -2, y = 8
(1,200) :: (1, 200) :: 1200
(0.5, 1.5) :: (\frac12, \frac32) :: (1.5, 0.5) ;; (0.5000001, 1.5)
-3, 8 :: 8, -3 ;; \{-3, 8\} ;; 8 \text{ and } -3 ;; x = -3 \text{ or } x = 8 :: -3 ;; -3, 8, 1 ;; 3, 8
100,200 :: 100, 200 ;; 100200 :: 200
\{1,2,3\} :: \{3,1,2\} ;; 3, 2, 1 :: \{1,2\} ;; \{1,2,4\}
1 \pm \sqrt{19} :: 1+\sqrt{19}, 1-\sqrt{19} ;; 1 ± √19 :: 1+\sqrt{19}
\begin{pmatrix} 1/2 \\ -3 \end{pmatrix} :: \begin{pmatrix}0.5\\-3\end{pmatrix} :: \begin{pmatrix}-3\\1/2\end{pmatrix} ;; -3
\begin{pmatrix}1&5\\0&2\end{pmatrix} :: \left[\begin{array}{cc}1&5\\0&2\end{array}\right] :: 2 ;; \begin{vmatrix}1&5\\0&2\end{vmatrix}
\begin{pmatrix}1\\2\end{pmatrix} :: \begin{bmatrix} 1 \\[2pt] 2 \end{bmatrix} ;; \frac12\begin{pmatrix}2\\4\end{pmatrix} :: \begin{pmatrix}1\\2\\0\end{pmatrix}
18 :: 18\,\mathrm{cm}^2 ;; 18 apples ;; \text{18 ways} ;; 18\text{ m/s} ;; \$18 ;; 18cm ;; 18 \text{ N} ;; 18^{\text{th}} :: 324 ;; 18^2 ;; 19 \text{ cm}
18 \text{ cm} :: 18 ;; 18 \text{ centimeters} ;; 18\ \mathrm{cm} :: 18 \text{ m} ;; 18 \text{ inches} ;; 180
24\mbox{ inches}^2 :: 24 \text{ in}^2 ;; 24 \text{ square inches} :: 24 \text{ cm}^2 ;; 2
\$18.90 :: 18.9 ;; \$18.9 ;; 18.90 \text{ dollars} :: 1890 ;; 18
\frac{270}7\text{ degrees} :: \frac{270}{7} ;; \frac{270}{7}^\circ ;; 38\frac47 :: 270
75^\circ :: 75° ;; 75 \text{ degrees} ;; 75\degree ;; \theta = 75^{\circ} :: 105^\circ ;; 75 \text{ radians} ;; 1
30^\circ, 60^\circ :: 60, 30 :: 30
35\% :: 35 ;; 0.35 ;; \frac{7}{20} ;; 35 \text{ percent} ;; 35.0% :: 0.35\% ;; 3.5 ;; 36\% ;; 3500
12.5 :: 12.5\% ;; 12\frac12\% :: 0.125 ;; 125\%
\text{odd} :: Odd ;; \textbf{odd} ;; \mathrm{odd} ;; \text{odd.} :: even ;; \text{not odd} ;; dod ;; \text{odd or even}
\text{ellipse} :: \text{an ellipse} ;; \text{Ellipse} :: \text{hyperbola}
east :: \text{East} :: teas ;; \text{northeast}
\text{no} :: No :: on ;; \text{yes}
\text{no solution} :: \text{No solution} ;; \text{no}\ \text{solution} :: \text{one solution}
\text{(B)} :: B ;; (B) ;; \textbf{(B)}\ 12 :: C ;; \text{(B) or (C)}
4:30 \text{ p.m.} :: \text{4:30 p.m.} ;; 4:30 :: 4:31 ;; 4:30 \text{ a.m.} ;; 2:15
47_8 :: 47 ;; 47_{\text{8}} ;; (47)_8 ;; 047_8 :: 74_8 ;; 47_{10} ;; 8 ;; 376
1A_{16} :: \text{1A}_{16} ;; 1A :: 1B_{16} ;; 1A_{12}
\pi :: 3.14159 ;; 3.1415927 :: 3.14 ;; \frac{22}{7} ;; 3.14158
500 :: 5 \cdot 10^2 :: 499.9999999 ;; 500.0000001 ;; 500 + 10^{-40}
12345678901234567890 :: 12345678901234567890.0 :: 12345678901234567891 ;; 1.2345678901234567 \times 10^{19}
0.0000002 :: 2 \times 10^{-7} ;; 2e-07 ;; \frac{1}{5000000} :: 0 ;; 2 \times 10^{-8} ;; \frac{1}{5000001}
\frac{1}{2^{99}} :: 2^{-99} :: \frac{1}{2^{98}} ;; 0
\frac{1}{2004!} :: \frac{1}{2004 \cdot 2003!} :: \frac{1}{2006!}
2^{2024} :: 4^{1012} :: 2^{2024} + 1 ;; 2^{2023}
(2^{-80}, 1) :: (4^{-40}, 1) :: (2^{-81}, 1)
43 :: 43 \cdot 1^{10^{9}} :: 10^{10^{10}} ;; (10^{9})! ;; ((9!)!)! ;; 2^{2^{2^{2^{2^{2}}}}} ;; e^{e^{e^{e^{e}}}} ;; \frac10
9^{9^{9^9}} :: 9^{9^{9^{9}}} :: 9^{9^9} ;; 43
1+i, 1-i :: 1 \pm i ;; 1-i, 1+i ;; x = 1+i \text{ or } x = 1-i :: 1+i ;; 2 \pm i
(1, 2i) :: (1, 2 i) :: (2i, 1)
x^2 + y^2 = 1 :: y^2 + x^2 - 1 = 0 :: x^2 + y^2 = 2 ;; 1 ;; x^2 - y^2 = 1
x \ge 3 :: 3 \le x ;; [3, \infty) ;; x \geqslant 3 :: x > 3 ;; x \le 3 ;; 3
3:4 :: \frac34 ;; 3 : 4 :: 4:3
(1,2), (3,4) :: (3,4), (1,2) ;; \{(1,2),(3,4)\} :: (2,1), (3,4) ;; (1,2) ;; (1,3), (2,4)
\text{Monday} :: \text{monday} :: \text{dynamo} ;; \text{Monday or Friday}
\emptyset :: \varnothing ;; \{\} :: 0
2i :: (1+i)^2 ;; \frac{-2}{i} :: 2 ;; -2i
\infty :: +\infty ;; ∞ :: -\infty ;; 0
"""

# gold :: replies that are right :: replies that are wrong; ¶ is a line break
REPLIES = r"""
58 :: Answer: 58. ;; **Answer: 58** ;; **Answer**: $58$ ;; Final answer: \(58\) ;; ANSWER:58 ;; answer: 58 :: Answer:
58 :: Answer:¶58 ;; ### Final Answer:¶\[¶58¶\] ;; Answer: 58¶¶I checked it 2 ways. ;; 答案：58 :: Answer: 580 ;; Answer: -58
58 :: Answer: 58 apples ;; Answer: There are 58 ways. ;; Answer: 25 + 33 = 58 ;; Answer: $x = 58$ :: Answer: 58 or 59
58 :: Answer: 58 (the sum of 25 and 33) ;; Answer: 58, since 29 is half ;; Answer: 58. Done in 3 steps. :: Answer: 58/3
58 :: Answer: 57¶No, wait.¶Answer: 58 ;; \boxed{57}¶Answer: 58 ;; Answer: 57¶So \boxed{58} :: Answer: 58¶Answer: 57 ;; \boxed{58}¶Answer: 57
58 :: Answer: $\boxed{58}$ ;; \boxed{58}¶Let us check the answer: 58 - 33 = 25. ;; {"answer": 58} :: Answer: it is not 58
58 :: Answer: 58</s> ;; Answer: `58` ;; Answer: *58* ;; Answer: 58 (25 + 33) ;; <answer>58</answer> :: Answer: 57 (or 58)
58 :: $\text{Answer: } 58$ ;; Answer: $58 ;; Answer: 58 ✅ ;; **Final Answer:**¶The sum is:¶$$58$$ :: 58¶Answer: unknown
58 :: \boxed 58 ;; \boxed {58} ;; \framebox{58} ;; \boxed{58} goes in \boxed{} ;; \fbox{$58$} :: \boxed{58 ;; \boxed{}
58 :: The answer is 58. ;; So we get $58$. ;; The final answer is $\frac{116}{2}$. :: Not 58 but 59. ;; I give up. ;; It is $58$ or $59$.
8 :: \boxed{8}, so again \boxed{8} ;; $\boxed{8}$ or $\boxed{2^3}$ ;; \boxed{6}, or rather \boxed{8} :: either $\boxed{6}$ or $\boxed{8}$
8 :: The side is \boxed{2} and the volume is \boxed{8} ;; \boxed{6}¶¶Correction: \boxed{8} :: \boxed{6}, \boxed{7}, \boxed{8}
8 :: \boxed{6} is wrong. \boxed{8} :: \boxed{6} (or possibly \boxed{8}) ;; \boxed{8} then \boxed{9 ;; \boxed{6} \text{ or } \boxed{8}
-3, 8 :: $\boxed{-3}$ and $\boxed{8}$ ;; $x_1 = \boxed{8}$, $x_2 = \boxed{-3}$ ;; Answer: -3 and 8 :: \boxed{-3}, \boxed{8}, \boxed{9}
\frac{3}{4} :: Answer: 3/4 ;; Answer: $\frac{3}{4}$. ;; Answer: The chance is \(0.75\) ;; It is 75% :: Answer: 3 ;; It is 4/3
1250 :: Answer: $1,250 ;; She pays $1,250. ;; Answer: 1,250 dollars :: Answer: 250
\text{east} :: Answer: East. ;; Answer: **east** :: Answer: west ;; Answer: not east
9 :: 8 + 4 = 2 + 7 = 9 </think> Answer: 9 ;; <think>a</think>b<think>c</think>\boxed{9} :: <think>\boxed{9}</think> ;; <think>\boxed{9}
8 :: Answer: She has 8 cats. ;; Answer: Tom's dog ate 8 of them ;; Answer: In total, Mr. Lee paid $8. ;; Answer: It takes about 8 hours :: Answer: Tom has at least 8 ;; Answer: Tom does not have 8
8 :: Answer: Tom and Ann need 8 more boxes. ;; **Answer:** The train arrives after $8$ minutes. ;; Answer: He ran 8 km in total. :: Answer: Tom has 18 cats. ;; Answer: Tom has 8 or 9 cats. ;; Answer: The square root of 8
8 :: Answer: Weng earned \$8 yesterday. ;; Answer: 8 students passed the test ;; Answer: We get x = 8. ;; Answer: Tom left 8 minutes earlier than Ann. :: Answer: more than 8 ;; Answer: negative 8 ;; Answer: Tom has 8 million
8 :: Answer: Tom bought 8 apples and oranges. ;; Answer: There are 8 ways to do it, in all. ;; Answer: It costs 8 dollars a day. :: Answer: Tom has 8 cats and 9 dogs. ;; Answer: The sum of 8 and x
\frac{3}{4} :: Answer: Ann ate 3/4 of the pie. ;; Answer: The chance of rain comes to 75%. :: Answer: Ann ate 1/4 of the pie.
2 - \frac{3}{\mathrm{e}} :: It is $2 - \frac{3}{\mathrm{e}}$. ;; So we get $2 - 3e^{-1}$. :: It is $2$. ;; It is $2 - 3$.
2\mathrm{e} :: It is $2\mathrm{e}$. ;; It is $2e$. :: It is $2$.
1 + 2\mathrm{i} :: It is $1 + 2\mathrm{i}$. ;; It is $2\text{i} + 1$. :: It is $3$.
\frac25 mgh :: It is $\frac{2}{5} m g h$. :: It is $\frac{2}{5}$.
25 :: So $r^2$ is $25$. ;; We find $A = 5 \times 5 = 25$. ;; It is $25 \text{ cm}$. :: The circle is $x^2 + y^2 = 25$. ;; It is $25 t$.
(4, 9) :: $x = \boxed{4}$, $y = \boxed{9}$ ;; $y = \boxed{9}$ and $x = \boxed{4}$ :: $y = \boxed{4}$ and $x = \boxed{9}$ ;; \boxed{4} or \boxed{9}
D :: The answer is (D). ;; Answer: D) 36 ;; Answer: (D) 36 :: The answer is (C). ;; Answer: (C) 36
9 :: <think></think>9 :: <think>a</think>\boxed{9}<think>or ;; <think>Answer: 9</think>I cannot tell.
"""
CHOICES = r"""
B :: Answer: (B) ;; Answer: B. ;; Answer: B) 12 J ;; Answer: $B$ ;; answer: b ;; Answer: Option B :: Answer: Both ;; Answer: C
B :: \boxed{\text{B}} ;; \boxed{\textbf{(B)}\ 5} ;; \boxed{B. 12} ;; \boxed{(B)} ;; Answer:¶**B** :: \boxed{B^2} ;; \boxed{B = 5}
B :: The answer is B. ;; The correct answer is **(B)** as A fails. ;; B ;; Option B is correct. :: Option B is wrong. ;; B fails.
B :: Answer: B because A fails ;; Answer: B - the ring is flat ;; Answer: B. A is too large. :: Answer: B or C ;; Answer: B, C
B :: \boxed{B} since \boxed{E = mc^2} ;; Answer: A¶No.¶Answer: B ;; Answer: B<|im_end|> :: \boxed{A} or \boxed{B} ;; Answer: (B) and (D)
B :: Answer: The correct option is B ;; Thinking done.¶¶**B** ;; {"answer": "B", "why": "A fails"} :: A. no¶B. no ;; Answer: B/C ;; \boxed{BC}
B :: **Final Answer**¶¶B. 12 J ;; Answer: B 12 J ;; The answer is:¶¶B) 12 J :: Answer: B¶Answer: none ;; \boxed{B} no, \boxed{A, B}
A :: Answer: A ;; Answer: A because it is flat ;; I choose A. :: Answer: A good guess is C ;; Answer: All of them ;; A ring is flat.
(d) :: Answer: D :: Answer: A
"""

DATA = Path(__file__).parent / "data"
KINDS = (DATA / "grading_kinds.txt").read_text(encoding="utf-8")


def rows(table, template="{}", answer_type="math"):
    for line in table.strip().splitlines():
        if not line or line.startswith("#"):
            continue
        gold, right, wrong = line.split(" :: ")
        for answers, correct in ((right, True), (wrong, False)):
            for answer in answers.split(" ;; "):
                yield gold, template.format(answer).replace("¶", "\n"), answer_type, correct


def read(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


@pytest.fixture(scope="module")
def grade():
    with Grader(GradingSettings(workers=1)) as grader:
        yield lambda gold, response, answer_type="math", truncated=False: grader.submit(
            Problem("id", "question", gold, answer_type), response, truncated
        ).result(timeout=300)


@pytest.mark.parametrize(
    "case",
    read(DATA / "grading_cases.jsonl") + read(DATA / "grading_field_cases.jsonl"),
    ids=lambda c: c["id"],
)
def test_labelled_case(grade, case):
    verdict = grade(case["gold"], case["response"], case["answer_type"], case["truncated"])
    assert (verdict.correct, verdict.exhausted) == (case["correct"], False)


@pytest.mark.parametrize(
    ("gold", "response", "answer_type", "correct"),
    [
        *rows(VALUES, r"So $\boxed{{{}}}$."),
        *rows(KINDS, r"So $\boxed{{{}}}$."),
        *rows(REPLIES),
        *rows(CHOICES, answer_type="choice"),
    ],
)
def test_variation(grade, gold, response, answer_type, correct):
    verdict = grade(gold, response, answer_type)
    assert (verdict.score, verdict.correct, verdict.exhausted) == (correct, correct, False)


def test_a_truncated_response_is_wrong_even_with_its_answer(grade):
    assert grade("5", r"</think>\boxed{5}", truncated=True) == UNFINISHED


def test_math500_golds_match_their_own_answers_and_no_other(grade, shared_data):
    problems = read(shared_data / "sets/math500.jsonl")
    assert len(problems) == 500
    for problem, other in zip(problems, problems[1:] + problems[:1], strict=True):
        gold = problem["answer"]
        for response in (rf"$\boxed{{{gold}}}$", f"Answer: ${gold}$", problem["solution"]):
            assert grade(gold, response).correct, (gold, response)
        same = gold == other["answer"].removeprefix("x=")
        assert grade(gold, other["solution"]).correct == same, (gold, other["answer"])


def test_real_responses(grade, shared_data):
    """The published labels miss some right answers, and pass no wrong one."""
    responses = read(shared_data / "grading/r1_responses.jsonl")
    verdicts = [(row["published_correct"], grade(row["gold"], row["response"]).correct) for row in responses]
    assert (verdicts.count((True, False)), verdicts.count((False, True))) == (0, 10)


@given(st.integers(-(10**30), 10**30), st.sampled_from(["{}", "{:,}", "{}.0", "{} cm", "${}$", "{:040}"]))
def test_an_integer_matches_itself_alone_in_any_notation(number, form):
    assert plain_verdict(str(number), form.format(number)) is True
    assert plain_verdict(str(number + 1), form.format(number)) is False


@given(st.fractions(max_denominator=10**12), st.integers(1, 9), st.sampled_from([0, Fraction(1, 10**25)]))
def test_fractions_are_compared_exactly(grade, value, scale, gap):
    other = value + gap
    answer = rf"\boxed{{\frac{{{other.numerator * scale}}}{{{other.denominator * scale}}}}}"
    assert grade(str(value), answer).correct == (gap == 0)


PIECES = [*'{}\\$*.,:%_^ \n1A("', r"\boxed", r"\text{", r"\overline{", "Answer:", " or ", "e", "٣", "cm"]
noise = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


@given(noise, st.integers())
def test_the_last_statement_wins_whatever_stands_before(before, number):
    assert stated_answer(f"{before}\nHence \\boxed{{{number}}}") == str(number)
    assert stated_answer(f"{before}\nHence.\nAnswer: {number}") == str(number)


@given(noise)
def test_no_text_breaks_extraction(text):
    answer = stated_answer(text) or ""
    assert len(answer) <= MAX_ANSWER
    assert plain_verdict("77", answer) is not True
    assert chosen_letter(text) != "B"
