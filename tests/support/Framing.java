import com.google.protobuf.*;
import java.io.*;
import java.nio.ByteBuffer;
import java.nio.file.*;
import java.util.*;
import org.apache.avro.Schema;
import org.apache.avro.generic.*;
import org.apache.avro.io.*;

/** Writes or reads one framed message with Java's own libraries, for each line "FORMAT SCHEMA ID TEXT" or "FORMAT SCHEMA HEX". */
public class Framing {
    public static void main(String[] arguments) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String[] words = line.split(" ", 4);
            boolean isAvro = words[0].equals("AVRO");
            Path schema = Path.of(words[1]);
            if (words.length == 4) {
                var out = new ByteArrayOutputStream();
                out.write(ByteBuffer.allocate(5).put((byte) 0).putInt(Integer.parseInt(words[2])).array());
                if (isAvro) {
                    Schema parsed = new Schema.Parser().parse(schema.toFile());
                    Object record = new GenericDatumReader<>(parsed).read(null, DecoderFactory.get().jsonDecoder(parsed, words[3]));
                    new GenericDatumWriter<>(parsed).write(record, EncoderFactory.get().directBinaryEncoder(out, null));
                } else {
                    var message = DynamicMessage.newBuilder(firstMessage(schema));
                    TextFormat.merge(words[3], message);
                    out.write(0);
                    message.build().writeTo(out);
                }
                System.out.println(HexFormat.of().formatHex(out.toByteArray()));
            } else {
                var in = new ByteArrayInputStream(HexFormat.of().parseHex(words[2]));
                in.skip(isAvro ? 5 : 6);
                System.out.println(isAvro
                    ? new GenericDatumReader<>(new Schema.Parser().parse(schema.toFile())).read(null, DecoderFactory.get().binaryDecoder(in, null))
                    : TextFormat.printer().shortDebugString(DynamicMessage.parseFrom(firstMessage(schema), in)));
            }
        }
    }

    static Descriptors.Descriptor firstMessage(Path descriptors) throws Exception {
        var files = new ArrayList<Descriptors.FileDescriptor>();
        for (var file : DescriptorProtos.FileDescriptorSet.parseFrom(Files.readAllBytes(descriptors)).getFileList()) {
            files.add(Descriptors.FileDescriptor.buildFrom(file, files.toArray(Descriptors.FileDescriptor[]::new)));
        }
        return files.get(files.size() - 1).getMessageTypes().get(0);
    }
}
