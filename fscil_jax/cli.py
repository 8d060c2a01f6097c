import sys
from fscil_jax import process
def main():
    process.tune()
    from fscil_jax.config import read_config
    from fscil_jax.training import devices
    from fscil_jax.experiment import run
    from fscil_jax.table import format_results
    c=read_config(sys.argv[1],dict(a.split("=") for a in sys.argv[3:]))
    devices.use_cpu_cores(128)
    print(format_results(run(c,sys.argv[2])))
if __name__=="__main__": main()
