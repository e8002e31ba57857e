"""The interface of a teacher, and the one that suits every modality."""

from tfrobust.training.teachers.base import Teacher, TeacherContext, TeacherOutput
from tfrobust.training.teachers.consistency import fit_consistency_teacher

__all__ = ["Teacher", "TeacherContext", "TeacherOutput", "fit_consistency_teacher"]
