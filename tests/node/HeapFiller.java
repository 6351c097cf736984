import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;

/** Idles until the file /tmp/fill exists, then fills the heap to within 16 MiB of -Xmx and creates /tmp/filled. */
public class HeapFiller {
    private static final int BLOCK_BYTES = 64 << 10;
    private static final ArrayList<byte[]> BLOCKS = new ArrayList<>();

    public static void main(String[] arguments) throws Exception {
        while (!Files.exists(Path.of("/tmp/fill"))) {
            Thread.sleep(1000);
        }
        long blockCount = (Runtime.getRuntime().maxMemory() - (16 << 20)) / BLOCK_BYTES;
        while (BLOCKS.size() < blockCount) {
            BLOCKS.add(new byte[BLOCK_BYTES]);
        }
        Files.createFile(Path.of("/tmp/filled"));
        Thread.sleep(Long.MAX_VALUE);
    }
}
