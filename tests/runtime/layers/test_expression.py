import pytest

from support.layers import check, check_refused

TERMS = """
    0w 1w 1h 1d 1c 0n 7 7.9 2e1 +(1w,1h) -(1w,1h) *(1w,1.5) /(1w,2) *(/(1w,2),2) //(1w,2)
    +(//(-7,2),9) +(//(-7.5,2),9) max(1w,1h) min(1w,2.5) pow(1h,2) fmod(1w,3) remainder(-1,1w)
    *(atan2(1w,1h),9) logaddexp(1w,1h) abs(-3) neg(-3) +(sign(-2.5),4) square(1h) sqrt(50)
    *(rsqrt(3),20) *(reciprocal(3),20) exp(2) log(99) log10(999) *(sin(1),9) *(cos(1),9)
    *(tan(1),9) *(asin(0.5),9) *(acos(0.5),9) *(atan(2),9) sinh(2) cosh(2) asinh(9) acosh(9)
    *(tanh(1),9) *(atanh(0.5),9) *(erf(1),9) trunc(2.7) ceil(2.2) floor(2.7) round(2.5)
    and(1w,6) or(1w,8) xor(1w,2) lshift(1h,2) rshift(1w,1) *(0.7,10)
"""


@pytest.mark.parametrize("term", TERMS.split())
def test_terms(term):
    # The resized blob is as wide as the term's value.
    check("Interp", (1,), (2, 3, 5, 7), resize_type=1, size_expr=f"{term},1h")


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("open(0w)", "unknown term open"),
        ("0q", "unknown term 0q"),
        ("+(0w)", "+ lacks an operand"),
        ("1w", "need 2"),
        ("1,1,1,1,0w", "1 to 4 axes"),
        ("//(0w,0)", "fails on [(4,)]"),
        ("sqrt(-1)", "fails on"),
        ("and(0w,1.5)", "fails on"),
        ("square(square(square(square(square(99)))))", "too large"),
        ("lshift(1,2000000000)", "too large"),
        ("1e999", "too large"),
    ],
)
def test_refusals(expression, message):
    check_refused(message, "Reshape", (4,), shape_expr=expression)
