# The packages LANE-ARCH and LANE-bundle-ARCH, for each lane of a repository. Each runs the
# `enginekiln` command on a cache that holds the lane's downloads, so it has Bazel's bytes.
{ pkgs, own, fhs, downloads, command }:
{ src, extraArchs ? [ ] }:

let
  inherit (builtins) attrNames concatMap elemAt filter match pathExists readDir;
  defaultCpu = "x86_64";
  lanesFolder = "third_party/lanes";
  inSource = path: src + "/${path}";

  # Reads a dict of architectures.bzl, which is JSON but for its trailing commas.
  constant = name:
    let
      text = builtins.readFile "${own "python/enginekiln"}/gpu/architectures.bzl";
      dict = builtins.head (elemAt (builtins.split "\n${name} = ([{][^}]*[}])" text) 1);
      parts = builtins.split ",[ \n]*([]}])" dict;
    in
    builtins.fromJSON (builtins.concatStringsSep "" (concatMap (part: if builtins.isList part then part else [ part ]) parts));
  architectures = builtins.concatLists (builtins.attrValues (constant "SUPPORTED")) ++ extraArchs;
  requiredCpu = constant "REQUIRED_CPU";

  entries =
    if pathExists (inSource lanesFolder) then attrNames (readDir (inSource lanesFolder))
    else throw "${toString src} has no ${lanesFolder}. Make a lane with `enginekiln pin`, and `git add` it.";
  namesLike = pattern: concatMap (entry: let found = match pattern entry; in if found == null then [ ] else found) entries;
  lanes = namesLike "([a-z][a-z0-9_]*)\\.json";
  laterCpus = namesLike "([a-z0-9_]+)";

  # Whether a patch in this file or folder changes what CMake reads, as in `is_cmake_source`.
  changesNativeCode = path:
    if builtins.readFileType path == "directory" then
      builtins.any (name: changesNativeCode (path + "/${name}")) (attrNames (readDir path))
    else
      builtins.length (builtins.split "\n(diff|---|[+]{3}) [^\n]*(csrc/|cmake/|CMakeLists)" "\n${builtins.readFile path}") > 1;

  # Shell code that copies a file or a folder of `src`, if it is there, to the same place here.
  copy = path:
    if !pathExists (inSource path) then "" else ''
      mkdir -p ${dirOf path}
      cp -r --no-preserve=mode ${builtins.path { path = inSource path; name = baseNameOf path; }} ${path}
    '';

  packagesOfLock = lane: path:
    let
      lock = builtins.fromJSON (builtins.readFile (inSource path));
      cpu = lock.cpu or defaultCpu;
      patches = "patches/${lane}";
      download = downloads.download src;

      release = map download (filter (pin: pin != null) [ lock.wheel (lock.sdist or null) (lock.source or null) ] ++ lock.externals or [ ]);
      gcc = if cpu == defaultCpu then "gcc" else "gcc_${cpu}";
      # Nix must know a build's downloads before it starts, so any compile gets all that one may read.
      forCompiling = map download (lock.runtime ++ lock.sources or [ ])
        ++ downloads.toolchains [ "bootstrap" "cmake" "cuda" "cutlass" gcc "ninja" "python" ];
      # A source tree may have native changes of its own, and `externals` are pinned only for some.
      isWheelCompiled = lock ? source || lock ? externals || pathExists (inSource patches) && changesNativeCode (inSource patches);

      package = name: verb: compiles: arch: {
        inherit name;
        value = pkgs.runCommand name { allowedReferences = [ ]; } ''
          ${downloads.cacheWith (release ++ (if compiles then forCompiling else [ ]))}
          mkdir workspace $out
          cd workspace
          ${builtins.concatStringsSep "" (map copy (pkgs.lib.unique [ "${lanesFolder}/${lane}.json" path patches ]))}
          ${if compiles then fhs.always "enginekiln" command else command} ${verb} ${lane} --arch ${arch} --cpu ${cpu} -o $out
        '';
      };
      packagesFor = arch:
        let target = if cpu == requiredCpu.${arch} or defaultCpu then arch else "${arch}-${cpu}";
        in [
          (package "${lane}-${target}" "build" isWheelCompiled arch)
          (package "${lane}-bundle-${target}" "bundle" true arch)
        ];
    in
    concatMap packagesFor (filter (arch: cpu == requiredCpu.${arch} or cpu) architectures);

  locksOf = lane: filter (path: pathExists (inSource path))
    ([ "${lanesFolder}/${lane}.json" ] ++ map (cpu: "${lanesFolder}/${cpu}/${lane}.json") laterCpus);
in
builtins.listToAttrs (concatMap (lane: concatMap (packagesOfLock lane) (locksOf lane)) lanes)
