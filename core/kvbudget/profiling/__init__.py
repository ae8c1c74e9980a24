"""Measuring the budget of a transformers model, or of a function, as ``kvbudget profile`` does."""

from kvbudget.profiling._report import Report
from kvbudget.profiling._runs import profile_function, profile_model
from kvbudget.profiling._user_function import names_a_function

__all__ = ["Report", "names_a_function", "profile_function", "profile_model"]
