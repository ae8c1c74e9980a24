"""The releases, newest first. Each file says what its release changed from the one before."""

from kvbudget_vllm._releases import ascend_0_23, v0_33, v0_34, v0_35, v0_36

RELEASES = (v0_36.RELEASE, v0_35.RELEASE, v0_34.RELEASE, v0_33.RELEASE)
ASCEND_RELEASES = (ascend_0_23.RELEASE,)
