{
  description = "Patched LLM engine wheels, one per GPU architecture, byte for byte reproducible";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs = { self, nixpkgs }:
    let
      system = "x86_64-linux";
      pkgs = nixpkgs.legacyPackages.${system};
      python = pkgs.python3.withPackages (packages: [ packages.pip packages.uv ]);
      enginekiln = import ./nix/enginekiln.nix { inherit pkgs python; source = self; };
      bazel = import ./nix/bazel.nix { inherit pkgs python; source = self; };
    in
    {
      packages.${system} = { inherit enginekiln; default = enginekiln; };

      checks.${system}.builds-a-wheel = pkgs.runCommand "enginekiln-builds-a-wheel" { } ''
        ${python}/bin/python3 ${./tests/nix/check.py} ${enginekiln}/bin/enginekiln
        touch $out
      '';

      # Compilers and CUDA are Bazel's pins. From Nix, they would change every cache key.
      devShells.${system}.default = pkgs.mkShellNoCC {
        packages = [
          bazel
          enginekiln
          python
          pkgs.git
          pkgs.bazel-buildtools
          pkgs.clang-tools
          pkgs.mypy
          pkgs.ruff
        ];
      };
    };
}
