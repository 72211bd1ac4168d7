"""Named steps that rewrite a program, and recipes, which list them."""

from lambdapack.transforms.accumulate_products import AccumulateProducts
from lambdapack.transforms.batch_calls import BatchCalls
from lambdapack.transforms.decouple import Decouple
from lambdapack.transforms.drop_dead import DropDead
from lambdapack.transforms.drop_zero_fills import DropZeroFills
from lambdapack.transforms.fuse_chains import FuseChains
from lambdapack.transforms.fuse_producer import FuseProducer
from lambdapack.transforms.precision import EmulateProducts, LowerPrecision
from lambdapack.transforms.read_through import ReadThrough
from lambdapack.transforms.recipe import DEFAULT_RECIPE, Recipe, as_recipe
from lambdapack.transforms.scheduling import Prefetch, SetDevice, SetOrder, SetPlacement, TileLoops
from lambdapack.transforms.schema import recipe_schema
from lambdapack.transforms.split_reduction import SplitReduction
from lambdapack.transforms.step import REGISTRY, Rewrite, Step, register, require
from lambdapack.transforms.strassen import Strassen
from lambdapack.transforms.use_symmetry import UseSymmetry

__all__ = [
    "DEFAULT_RECIPE",
    "REGISTRY",
    "AccumulateProducts",
    "BatchCalls",
    "Decouple",
    "DropDead",
    "DropZeroFills",
    "EmulateProducts",
    "FuseChains",
    "FuseProducer",
    "LowerPrecision",
    "Prefetch",
    "ReadThrough",
    "Recipe",
    "Rewrite",
    "SetDevice",
    "SetOrder",
    "SetPlacement",
    "SplitReduction",
    "Step",
    "Strassen",
    "TileLoops",
    "UseSymmetry",
    "as_recipe",
    "recipe_schema",
    "register",
    "require",
]
