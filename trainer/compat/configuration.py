"""The names under which pickle saves plain configuration."""

# Classes that only keep the values they are given.
PLAIN = frozenset(
    {
        *(f"builtins.{name}" for name in ("bool", "dict", "float", "frozenset", "int", "list", "range", "slice")),
        *("builtins.str", "builtins.tuple", "argparse.Namespace", "types.SimpleNamespace"),
        *(f"typing.{name}" for name in ("Any", "Dict", "List", "Tuple", "Union", "Optional")),
        *(f"datetime.{name}" for name in ("date", "datetime", "time", "timedelta", "timezone")),
        *(
            f"{module}.{name}"
            for module in ("pathlib", "pathlib._local")  # the second in Python 3.13
            for name in ("Path", "PosixPath", "WindowsPath", "PurePosixPath", "PureWindowsPath")
        ),
        *("decimal.Decimal", "uuid.UUID", "jsonargparse._namespace.Namespace", "numpy.dtype"),
        *("omegaconf.base.ContainerMetadata", "omegaconf.base.Metadata", "omegaconf.base.UnionNode"),
        *(
            f"omegaconf.nodes.{name}Node"
            for name in ("Any", "Boolean", "Bytes", "Enum", "Float", "Integer", "Path", "String")
        ),
    }
)
# Reading a member of one of these resolves `${...}`, which calls whatever function the program has registered.
INTERPOLATING = frozenset(f"omegaconf.{kind.lower()}config.{kind}Config" for kind in ("Dict", "List", "Tuple"))
INTERPOLATING_DEFAULTS = {"_flags_cache": None}  # the attributes that they leave out of their pickles
# Subclasses of dict, whose items torch refuses to set.
DICTS = frozenset(
    {
        "collections.defaultdict",  # in which OmegaConf caches what `${now:}` gave
        *(f"{fabric}.utilities.data.AttributeDict" for fabric in ("lightning_fabric", "lightning.fabric")),
        *(f"{name}.utilities.parsing.AttributeDict" for name in ("pytorch_lightning", "lightning.pytorch")),
    }
)
NUMPY_SCALARS = frozenset({"numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"})  # (dtype, bytes)
GET_ITEM = "_operator.getitem"  # rebuilds an annotation such as `List[int]`, which a structured config keeps
