"""What the course's notebooks call: to grade an exercise, and to fit a lesson to the learner's machine."""

from lessons.grading import grade, solution
from lessons.machine import has, use_device

__all__ = ["grade", "has", "solution", "use_device"]
